"""The errors and the warning that tt-export raises."""


class TicoError(Exception):
    """Base of every error of ours. The message names the cause and the fix."""


class ExportError(TicoError):
    """The model cannot be exported."""


class FileFormatError(TicoError):
    """A file is not a Circle model that this release can read."""


class InputError(TicoError):
    """An argument, an option or an input file is not what was expected."""


class DeviceError(TicoError):
    """A device is missing, or cannot run the model."""


class TicoWarning(UserWarning):
    """Something that works, but that the user should know about."""
