"""From a syntax tree to one immutable Model, whose expressions are a shared graph."""
