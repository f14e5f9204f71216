"""The indexer of sparse attention."""
