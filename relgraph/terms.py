from relgraph.io.terms import file_terms, joined_terms, run_terms

__all__ = ["file_terms", "joined_terms", "run_terms"]
