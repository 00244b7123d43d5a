"""The schema and validation of a model's `config.json`."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from keras_notes.core import families
from keras_notes.core.errors import ModelError
from keras_notes.core.families import FAMILIES, HEAD_OUTPUTS, HEADS, RULES, Family, Switches
from keras_notes.core.files import write_json

FORMAT_VERSION = 1
MAX_CONFIG_BYTES = 1 << 20
# The maximum of each numeric config value.
MAX_VALUES = {
    **dict.fromkeys(("channels", "features", "workers"), 256),
    **dict.fromkeys(("lags", "late_lags"), 500),
    **dict.fromkeys(("level_lag", "delay_frames", "chances", "clip_uses"), 100),
    **dict.fromkeys(("units", "projection_units", "lstm_units"), 2048),
    **{name: 200 for constants in (HEADS | RULES).values() for name in constants if name.endswith("_frames")},
    **dict.fromkeys(("dilations", "onset_dilations"), 50),
    "look_ahead_dilations": 100,
    "shared_channels": 64,
    "depth": 8,
    "wait_frames": 30,
    "batch_size": 4096,
    "clip_seconds": 120,
}
MAX_LIST_LENGTH = 16
STREAM_FIELDS = ("music", "batch_size", "recordings")
STREAM_SEED_STRIDE = 50_000  # between the seeds of consecutive streams


@dataclass(frozen=True)
class TrainingConfig:
    """The hyperparameters and data sources of `keras-notes train`."""

    epochs: int = 2
    steps_per_epoch: int = 500  # a checkpoint follows each epoch
    batch_size: int = 4
    clip_seconds: float = 3.0
    learning_rate: float = 4e-3
    seed: int = 0
    optimizer: str = "muon"  # or "sgd", both with warmup and decay; or "adam", with a constant learning rate
    music: str = "lines"  # one of `data.sources.GENERATORS`, or "scores" for the notation model
    same_clips: bool = False  # whether every epoch reuses the clips of the first
    start_from: str | list[str] | None = None  # models to copy initial weights from, where they are compatible
    frozen: list[str] = field(default_factory=list)  # non-trainable layers; if set, only their weights are copied
    sounds: str | None = None  # a directory from `keras-notes prepare`; None for synthetic pianos only
    recordings: dict[str, float] = field(default_factory=dict)  # the fraction of clips from each packed data set
    onsets_only: list[str] = field(default_factory=list)  # the data sets whose offsets the loss ignores
    precision: str = "float32"  # or Keras's "mixed_bfloat16", which is faster on hardware that supports it
    more_epochs: list[int] = field(default_factory=list)  # the epoch count of each additional round
    teacher: str | None = None  # a model to distil, such as piano_large; its onsets weigh 50% in the targets
    workers: int = 1  # data loader processes; a GPU needs several
    streams: list[dict[str, Any]] = field(default_factory=list)  # the parts of a batch; each overrides STREAM_FIELDS
    clip_uses: int = 1  # the mean number of batches that contain a clip
    final_learning_rate: float | None = None  # if set, the learning rate decays to it linearly, not along a cosine
    warmup_steps: int | None = None  # by default a tenth of the steps, and at most 200
    weight_decay: float = 0.01  # of the kernels that Muon updates
    blend_with: str | None = None  # a model whose compatible weights make up 20% of the final ones, against forgetting

    def __post_init__(self) -> None:
        if any(stream.keys() - STREAM_FIELDS for stream in self.streams):
            raise ModelError(f"expected streams with keys from {', '.join(STREAM_FIELDS)}, but got {self.streams}")
        if self.clip_uses < 1 or (self.clip_uses > 1 and self.same_clips):
            raise ModelError(f"expected clip_uses >= 1, and 1 with same_clips, but got {self.clip_uses}")
        if self.batch_size < 1:
            raise ModelError(f"expected batch_size >= 1, but got {self.batch_size}")
        if self.streams:
            self.split_streams()  # validates each stream
        if not (all(share > 0 for share in self.recordings.values()) and sum(self.recordings.values()) <= 1):
            raise ModelError(f"expected positive shares of recordings that add up to at most 1: {self.recordings}")

    def split_streams(self) -> list[TrainingConfig]:
        """Return a config with its own seed for each of `streams`, or only this config if there are none."""
        return [
            replace(self, streams=[], seed=self.seed + STREAM_SEED_STRIDE * stream_index, **stream)
            for stream_index, stream in enumerate(self.streams or [{}])
        ]

    def split_rounds(self) -> list[TrainingConfig]:
        """Return a config per round. Each continues from the previous weights, with a new seed and optimiser."""
        epoch_counts = [self.epochs, *self.more_epochs]
        return [
            replace(self, epochs=epoch_count, seed=self.seed + 1000 * round_index, more_epochs=[])
            for round_index, epoch_count in enumerate(epoch_counts)
        ]


@dataclass(frozen=True)
class ModelConfig:
    name: str
    family: str
    purpose: str = ""
    architecture: dict[str, Any] = field(default_factory=dict)  # the arguments of the family's class
    decision: dict[str, float] = field(default_factory=dict)  # thresholds, which training doesn't depend on
    training: TrainingConfig = field(default_factory=TrainingConfig)
    format_version: int = FORMAT_VERSION
    heads: Any = None  # `Switches` from `HEADS`; by default those that `architecture` implied in 0.3.0
    rules: Any = None  # `Switches` from `RULES`, with the same default

    def __post_init__(self) -> None:
        heads, rules = _infer_switches(self.architecture) if self.family == "chords" else ({}, {})
        for kind, inferred_switches, defaults in (("heads", heads, HEADS), ("rules", rules, RULES)):
            switches = inferred_switches if getattr(self, kind) is None else getattr(self, kind)
            if switches and self.family != "chords":
                raise ModelError(f'only the family "chords" takes {kind}, but {self.name} has family={self.family!r}')
            object.__setattr__(self, kind, families.add_default_constants(switches, defaults, kind))

    @property
    def family_spec(self) -> Family:
        if self.family not in FAMILIES:
            raise ModelError(f"{self.name} has the unknown family {self.family!r}; expected {', '.join(FAMILIES)}")
        return FAMILIES[self.family]

    @property
    def graph_outputs(self) -> tuple[str, ...]:
        return *self.family_spec.outputs, *(name for name in HEAD_OUTPUTS if name in self.heads)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> ModelConfig:
        for section in ("architecture", "heads", "rules", "training"):
            _check_limits(section, fields.get(section))
        return cls(**{**fields, "training": TrainingConfig(**fields.get("training", {}))})

    @classmethod
    def load(cls, path: Path) -> ModelConfig:
        return cls.from_file_fields(read_config_fields(path), path)

    @classmethod
    def from_file_fields(cls, fields: dict[str, Any], path: Path) -> ModelConfig:
        """As `from_dict`, but raise a `ModelError` that names `path` if `fields` don't match the schema."""
        try:
            return cls.from_dict(fields)
        except (TypeError, AttributeError, RecursionError) as error:
            raise ModelError(f"{path} is not a model config: {error}") from error

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))


def read_config_fields(path: Path) -> dict[str, Any]:
    """Parse the JSON object in `path`, and check its size and its `format_version`."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ModelError(f"{path} is not a model config: it exceeds the limit of {MAX_CONFIG_BYTES:,} bytes")
    try:
        fields = json.loads(path.read_bytes())
        check_format_version(fields.get("format_version", FORMAT_VERSION), path)
    except (json.JSONDecodeError, UnicodeDecodeError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"{path} is not a model config: {error}") from error
    return fields


def _infer_switches(architecture: dict[str, Any]) -> tuple[Switches, Switches]:
    """Return the default `(heads, rules)` that `architecture` implies, for the family "chords"."""
    late_heads = {"late_onset": {}, "frequency": {"spectrum_lag_frames": architecture.get("delay_frames", 0)}}
    rules = families.get_default_rules(architecture.get("wait_frames", 0))
    if "look_ahead" in architecture:
        rules = {"peak_picking": {}, "held_notes": {}}
    return late_heads if architecture.get("late_lags") else {}, rules


def _check_limits(name: str, value: Any) -> None:
    if isinstance(value, dict):
        for item in value.items():
            _check_limits(*item)
    elif isinstance(value, list | tuple):
        if len(value) > MAX_LIST_LENGTH:
            raise ModelError(f"the config's {name} has {len(value)} entries, and the limit is {MAX_LIST_LENGTH}")
        for entry in value:
            _check_limits(name, entry)
    elif name in MAX_VALUES and value is not None and not 0 <= value <= MAX_VALUES[name]:
        raise ModelError(f"the config's {name} is {value}, and the limit is 0 to {MAX_VALUES[name]}")


def check_format_version(version: int, source: Path, max_version: int = FORMAT_VERSION) -> None:
    if version > max_version:
        raise ModelError(
            f"{source} has format_version {version}, but this release reads up to {max_version}; upgrade keras-notes"
        )
