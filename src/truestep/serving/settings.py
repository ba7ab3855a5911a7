"""The settings of the commands that take a saved model."""

from truestep.core.settings import Settings, setting


class LengthSettings(Settings, title="data"):
    """What `evaluate` reads of a row."""

    max_length: int | None = setting(
        None, "Tokens kept of each text: the length that the model was saved with, or else its limit.", at_least=2
    )
    max_target_length: int | None = setting(None, "The same for an encoder-decoder's targets.", at_least=2)


class BenchSettings(Settings, title="measurement"):
    batch_size: int = setting(1, "Texts in a batch.", at_least=1)
    length: int | None = setting(None, "Tokens in a text: 128 if not given, or the most that all can take.", at_least=2)
    threads: int | None = setting(None, "CPU threads; all cores if not given.", at_least=1)
    device: str = setting("auto", "cpu, cuda, cuda:N or mps. ONNX folders run on the CPU.")
