"""KL control of parts that move independently, and meet only in the end cost."""
