"""Many joints or agents, which move independently and are coupled only through the end cost."""
