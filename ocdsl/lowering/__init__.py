"""The expression graph in other forms: sympy, CasADi and the kernel IR."""
