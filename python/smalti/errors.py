"""The exceptions. A wrong argument or option of a launch is a plain `TypeError`, `ValueError` or `KeyError`."""


class SmaltiError(Exception):
    """The base of the others. By itself it means a bug in smalti."""


TritonError = SmaltiError


class CompilationError(SmaltiError):
    """A kernel cannot be compiled. `file` and `line` say where the mistake is, if that is known."""

    def __init__(self, message: str, file: str | None = None, line: int | None = None) -> None:
        super().__init__(message)
        self.file = file
        self.line = line


class UnsupportedLanguageConstruct(CompilationError):
    """The kernel may be good Triton, but smalti cannot compile it."""


class CompileTimeAssertionFailure(CompilationError):
    """A `static_assert` failed."""


class OutOfResources(CompilationError):
    """The kernel's tiles do not fit the chip."""


class ToolchainError(SmaltiError):
    """The driver or the C compiler did not make machine code of the kernel."""


class DeviceError(SmaltiError, RuntimeError):
    """There is no usable device, or its driver reported a failure."""


class KernelFault(SmaltiError, RuntimeError):
    """The interpreter or the simulator caught an access out of bounds, a race or a deadlock."""


class ModelError(SmaltiError, ValueError):
    """An ONNX model or a saved engine is malformed, or uses something unsupported."""


class AutotunerError(SmaltiError, ValueError):
    """No configuration is left to choose from."""


PTXASError = ToolchainError
InterpreterError = KernelFault
