"""An import hook that lets Pyserini be imported without network access.

Pyserini downloads its catalog of prebuilt indexes from GitHub on first use. But `pyserini.prebuilt_index_info`, which
`pyserini.search`, `.util`, `.encode` and `.index` all import, uses it at import time to resolve two aliases. The hook
gives that import placeholder records, then discards them and registers the aliases for lazy resolution. The catalog
has the same entries either way.

`install-java` copies this file into the environment, where it runs at every interpreter start-up. So it imports only
the standard library, and as little as possible at module level.
"""

import io
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

CATALOG_MODULE = "pyserini.prebuilt_index_info"
CATALOG_URL = "https://raw.githubusercontent.com/castorini/prebuilt-indexes/"
ALIASED_INDEXES = ("msmarco-v1-passage.unicoil", "msmarco-v2-passage.unicoil-0shot")


class LazyCatalogFinder:
    """A `sys.meta_path` finder that loads `CATALOG_MODULE` with `_LazyCatalogLoader`."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return the spec of `CATALOG_MODULE`, or None for any other module."""
        spec = PathFinder.find_spec(name, sys.modules["pyserini"].__path__) if name == CATALOG_MODULE else None
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _LazyCatalogLoader(name, spec.loader.path)
        return spec


class _LazyCatalogLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        try:
            self._execute_with_placeholders(module)
        except (KeyError, AttributeError):  # A Pyserini release with other aliases or internals is imported unchanged.
            super().exec_module(module)

    def _execute_with_placeholders(self, module: ModuleType) -> None:
        import json
        import urllib.request

        urlopen, is_importing = urllib.request.urlopen, True
        records = [
            {"name": name, "description": name, "filename": "", "urls": [], "md5": "", "size": 0}
            for name in ALIASED_INDEXES
        ]

        def open_placeholder(url, *arguments, **options):  # type: ignore[no-untyped-def]
            if is_importing and str(url).startswith(CATALOG_URL):
                return io.StringIO(json.dumps(records))
            return urlopen(url, *arguments, **options)

        urllib.request.urlopen = open_placeholder
        try:
            super().exec_module(module)
        finally:
            urllib.request.urlopen, is_importing = urlopen, False
        module.IMPACT_INDEX_INFO_MSMARCO._info = None
        aliases = module.IMPACT_INDEX_INFO_MSMARCO_ALIASES
        module.IMPACT_INDEX_INFO._aliases.update({alias: record["description"] for alias, record in aliases.items()})
        aliases.clear()


def install_import_hook() -> None:
    """Defer the catalog's download until a prebuilt index is looked up. No effect once Pyserini has imported it."""
    if LazyCatalogFinder not in sys.meta_path:
        sys.meta_path.insert(0, LazyCatalogFinder)
