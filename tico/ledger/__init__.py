"""The ledger: the kinds of call that ttnn's real kernels have got right, on the simulator.

`kinds` sorts calls into kinds, `paths` knows the sizes at which each kernel changes its way of working, and
`confirmed.tsv` lists the kinds that passed. `python -m tests.campaign` writes that file.
"""

from tico.ledger.confirmed import Entry, entries, unconfirmed
from tico.ledger.kinds import kind_of

__all__ = ["Entry", "entries", "kind_of", "unconfirmed"]
