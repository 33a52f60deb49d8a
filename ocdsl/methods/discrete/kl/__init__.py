"""KL control (Todorov 2006; Kappen, Gómez and Opper 2012): the controller picks a noise's law, at a price."""
