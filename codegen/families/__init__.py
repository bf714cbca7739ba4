"""Each module declares one family of operators as `OPERATORS`; its docstring heads the family."""
