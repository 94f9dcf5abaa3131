"""From a file to a graph, or to the reasons why it cannot be imported."""
