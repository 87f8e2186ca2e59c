"""The settings with which `load_encoder` opens a checkpoint."""

from dataclasses import dataclass

from colbert_pyserini.config.base import Settings, setting


@dataclass(frozen=True)
class DeviceSettings(Settings):
    """The `device` keyword, which the encoder and the scorer share."""

    device: str = setting("auto", "Where to encode and score: auto, cpu, cuda or cuda:N.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))  # It may be a torch.device.
        super().__post_init__()


@dataclass(frozen=True)
class EncoderSettings(DeviceSettings):
    """How a checkpoint is run. Each field is a parameter of `ColBERTEncoder`."""

    precision: str = setting("auto", "The encoder's precision: auto, fp32, int8 or int16 (CPU), or fp16 (GPU).")
    query_length: int | str | None = setting(
        None, "Pad or truncate queries to this many tokens, or to the `checkpoint`'s length. By default none is cut."
    )
    trust_remote_code: bool = setting(False, "Run the checkpoint's custom Python code. Only for one that you trust.")
