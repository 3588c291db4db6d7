"""Spellings: an operator written in simpler ones, where Circle has no builtin for it as it stands.

A spelling has the operator's own signature, and returns None where the builtin will do. It sees only the types of
its operands. A file that holds an older spelling still runs: the reader then leaves the builtins as they are.
"""

from tico.ir.spellings import elementwise, indexing, network, portable, spatial  # noqa: F401 (they register themselves)
from tico.ir.spellings.registry import Speller, spell, spells

__all__ = ["Speller", "spell", "spells"]
