"""The replies of a rehearsal's models: programs of different costs, each with a function for every problem."""

from contextlib import ExitStack

from experiments.command import Arguments

PROGRAM = """{{Weigh by the power {power}.}}
```python
import numpy as np

def select_next_node(current_node, destination_node, unvisited_nodes, distance_matrix):
    return unvisited_nodes[{power} % len(unvisited_nodes)]

def select_next_item(remaining_capacity, weights, values):
    return int(np.argmax(values / weights**{power}))

def priority(el, n, w):
    return float(el[{power}])

def heuristics(first, *others):
    return np.broadcast_to(first + 1.0, (len(first), len(first))) ** -{power}
```"""


def stage(given: Arguments, stack: ExitStack) -> list[str]:
    return [*(PROGRAM.format(power=power) for power in range(4)), "I have no program."]
