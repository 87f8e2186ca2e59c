"""A real Ray cluster of two nodes. It listens on loopback, and has no API server, which would probe cloud metadata."""

import ipaddress

import pytest

from colbert_pyserini.distributed.session import NO_TPU, restrict_to_loopback


@pytest.fixture(scope="module")
def ray_token():
    """Without a token, Ray would write one to the home directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", "for-these-tests")
        yield


@pytest.fixture(scope="module")
def cluster(ray_token):
    """Subprocesses of a test inherit the environment variables that keep Ray on loopback."""
    utils = pytest.importorskip("ray.cluster_utils")
    with restrict_to_loopback():
        cluster = utils.Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, include_dashboard=False, resources=dict(NO_TPU))
            yield cluster
        finally:
            cluster.shutdown()


def list_processes(node):
    import psutil  # A dependency of Ray.

    roots = [psutil.Process(info.process.pid) for infos in node.all_processes.values() for info in infos]
    return [*roots, *(child for process in roots for child in process.children(recursive=True))]


def find_actors(nodes, class_name):
    return [process for node in nodes for process in list_processes(node) if class_name in describe_process(process)[0]]


def describe_process(process):
    """Return the command line of `process`, and the addresses that it listens on."""
    import psutil

    try:
        addresses = [connection.laddr.ip for connection in process.net_connections() if connection.status == "LISTEN"]
        return " ".join(process.cmdline()), addresses
    except psutil.Error:
        return "", []


def is_loopback(address):
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback
