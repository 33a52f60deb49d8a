"""Results as pictures. What is drawn follows from the arrays of a result, so a saved one has it too."""
