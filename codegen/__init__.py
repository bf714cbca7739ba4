"""Makes each operator's schema, checks and wrappers from its declaration in `families`."""
