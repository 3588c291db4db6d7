"""The ledger: the kinds of call that ttnn's real kernels have got right, on the simulator.

`kinds` sorts calls into kinds, and `confirmed.tsv` lists those that passed. `python -m tests.campaign` writes it.
"""

from tico.program.ledger.confirmed import Entry, entries, unconfirmed
from tico.program.ledger.kinds import kind_of

__all__ = ["Entry", "entries", "kind_of", "unconfirmed"]
