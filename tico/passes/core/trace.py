"""What a pass changed, for `--trace-passes`."""

import xxhash
from torch import Tensor
from torch.export import ExportedProgram

from tico.ir.data import tensor_chunks


def _fingerprint(tensor: Tensor) -> str:
    digest = xxhash.xxh3_64()
    for chunk in tensor_chunks(tensor.detach()):
        digest.update(chunk)
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}, checksum {digest.hexdigest()[:8]}"


class ProgramListing:
    def __init__(self, program: ExportedProgram) -> None:
        stored = {**program.state_dict, **program.constants}
        self._lines = {
            **{f"constant {name}": _fingerprint(item) for name, item in stored.items() if isinstance(item, Tensor)},
            **{
                f"%{node.name}": f"{node.target}({', '.join([*map(str, node.args), *map(str, node.kwargs.items())])})"
                for node in program.graph.nodes
                if node.op != "placeholder"
            },
        }

    def changes_since(self, old: "ProgramListing") -> list[str]:
        gone = [f"  - {name} = {text}" for name, text in old._lines.items() if self._lines.get(name) != text]
        return gone + [f"  + {name} = {text}" for name, text in self._lines.items() if old._lines.get(name) != text]
