"""A problem's structure, found on the graph, and its optimality conditions, derived by sympy."""
