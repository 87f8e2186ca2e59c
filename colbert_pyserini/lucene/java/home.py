"""Checking and selecting a Java home directory.

`install-java` copies this file into the environment, where it runs at every interpreter start-up. So it imports only
`os`.
"""

# ruff: noqa: PTH118, PTH123
import os

MIN_JAVA_VERSION = 21


def is_supported_java(home: str) -> bool:
    """Return whether the Java in `home` can run Pyserini, according to its `release` file."""
    try:
        with open(os.path.join(home, "release"), "rb") as lines:
            release = dict(line.strip().replace(b'"', b"").partition(b"=")[::2] for line in lines)
        version = int(release[b"JAVA_VERSION"].replace(b"-", b".").split(b".")[0])
    except (OSError, KeyError, ValueError):
        return False
    # Pyserini requires this module, which trimmed runtimes omit.
    has_vector_module = b"MODULES" not in release or b"jdk.incubator.vector" in release[b"MODULES"]
    return version >= MIN_JAVA_VERSION and has_vector_module


def fall_back_on(home: str) -> None:
    """Set JAVA_HOME to `home`, unless it already names a supported Java."""
    current_home = os.environ.get("JAVA_HOME")
    if not (current_home and is_supported_java(current_home)) and is_supported_java(home):
        os.environ["JAVA_HOME"] = home
        # pyserini.eval runs the first `java` on the PATH.
        os.environ["PATH"] = os.pathsep.join([os.path.join(home, "bin"), os.environ.get("PATH", os.defpath)])
