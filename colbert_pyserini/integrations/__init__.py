"""Retrievers and re-rankers for LangChain and LlamaIndex. Each module needs the extra of its name."""
