"""A stand-in for the ttnn module on plain torch tensors, so that generated code gives numbers on any machine."""

from tico.devices.ttnn.emulator.formats import rounded
from tico.devices.ttnn.emulator.table import EMULATIONS
from tico.program.calls import FUNCTIONS
from tico.program.specs import DataType, Layout, Memory, TtnnObject

CONSTANTS = {constant.value: constant for kind in (DataType, Layout, Memory) for constant in kind}
OWN = {
    "ttnn.open_device": lambda **options: Name("device"),
    "ttnn.from_torch": lambda data, dtype, layout: rounded(data.clone(), dtype),
    "ttnn.to_device": lambda tensor, device, memory_config: tensor,
    "ttnn.to_torch": lambda tensor: tensor.clone(),
    "ttnn.typecast": rounded,
    "ttnn.copy": lambda source, target: target.copy_(source),
}


class Name:
    def __init__(self, path):
        self._path = path

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        path = f"{self._path}.{name}"
        return CONSTANTS.get(path) or OWN.get(path) or Name(path)

    def __call__(self, *args, return_weights_and_bias=False, **kwargs):
        args = [TtnnObject(item._path) if isinstance(item, Name) else item for item in args]
        if self._path not in EMULATIONS:
            return TtnnObject(self._path)(*args, **kwargs)
        result = EMULATIONS[self._path](*args, **FUNCTIONS[self._path].own_arguments(kwargs))
        return (result, [kwargs["weight_tensor"], kwargs["bias_tensor"]]) if return_weights_and_bias else result
