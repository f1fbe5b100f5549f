"""Loads the inputs of a run (source, settings, labels, model) and compares them with a record."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from carq_cli.batch.model_fingerprint import compute_model_stamp, is_same_model
from carq_cli.errors import CarqError
from carq_cli.media.frames import InputSource, open_source
from carq_cli.media.pipe import PipeReader, PipeSource
from carq_cli.results.record import ResultRecord
from carq_cli.segmenters.examples.collection import ExampleSet
from carq_cli.segmenters.prompts import PromptSet, collect_prompts
from carq_cli.settings import Settings

if TYPE_CHECKING:
    from carq_cli.stream.annotator import Annotator


class RunInputs:
    """The inputs of one run. Each is loaded on demand, so that finished work is skipped quickly."""

    def __init__(
        self,
        path: Path,
        settings: Settings,
        get_annotator: Callable[[], "Annotator"],
        example_set: ExampleSet | None = None,
    ) -> None:
        self.path, self.settings, self.get_annotator = path, settings, get_annotator
        self._example_set = example_set
        self.pipe_reader: PipeReader | None = None

    @cached_property
    def source(self) -> InputSource:
        """The opened source. Raises `CarqError` if it has no frame in the time range."""
        source = PipeSource(self.pipe_reader) if self.pipe_reader else open_source(self.path)
        time_range = self.settings.start, self.settings.end
        # Decoding up to a late --start can be slow, so the container's frame count is trusted.
        trusts_length = not source.seekable or (
            self.settings.start and source.count_frames(*time_range)
        )
        if not trusts_length and next(source.pictures(*time_range), None) is None:
            raise self.make_no_frames_error(source.incomplete)
        return source

    def make_no_frames_error(self, damage: str | None) -> CarqError:
        """Return the error for a source without frames. `damage` is the read error, if any."""
        cause = damage or "none lies between --start and --end"
        return CarqError(f"{self.path}: no frames to annotate: {cause}")

    def validate_inputs(self) -> None:
        """Raise `CarqError` for a bad source, prompt or model. The slow model check is last."""
        _ = self._prompt_set, self.get_model_fingerprint()

    def get_model_fingerprint(self) -> str:
        """Load the model if necessary, and return the digest of its config and weights."""
        return self.get_annotator().fingerprint

    def store_in_record(self, record: ResultRecord) -> None:
        """Store the settings and the digests of the labels, model and source in `record`."""
        record.settings, record.labels_digest = (
            _normalize_settings(self.settings),
            self._compute_labels_digest(),
        )
        record.model_stamp = compute_model_stamp(self.settings.model)
        record.model_fingerprint = self.get_model_fingerprint()
        if not self.pipe_reader:
            record.record_input(self.path)

    def describe_difference(self, record: ResultRecord) -> str | None:
        """Describe how the inputs in `record` differ from these, or return None if they match.

        The text completes the phrase "results made ...".
        """
        if record.by_hand:
            return "in carq review, which can also run the model on them"
        # A setting that is newer than the record had its default value.
        recorded, current = (
            _normalize_settings(Settings()) | record.settings,
            _normalize_settings(self.settings),
        )
        if changed := [f"--{name}" for name in current if recorded[name] != current[name]]:
            return f"with another {', '.join(changed)}"
        if record.has_input_changed(self.path):
            return "before the input changed"
        if self._compute_labels_digest() != record.labels_digest:
            return "with other examples" if self._example_set else "with other --labels"
        is_same = is_same_model(record, self.settings.model, self.get_model_fingerprint)
        return None if is_same else "with another model"

    @cached_property
    def _prompt_set(self) -> PromptSet:
        """The prompts of `--object` and `--labels`, collected for the source on first use."""
        return collect_prompts(self.settings, self.source)

    def _compute_labels_digest(self) -> str:
        """Return a digest of the prompts in `--labels`, independent of their file layout.

        With examples it is their digest, and with neither it is empty.
        """
        if self._example_set:
            return self._example_set.digest
        if self.settings.labels is None:
            return ""
        prompt_set = self._prompt_set
        names = {category.id: category.name for category in prompt_set.categories}
        tracks = [(id, names[track.category_id]) for id, track in prompt_set.tracks.items()]
        hasher = hashlib.sha256(ascii(tracks).encode())
        for prompt in sorted(prompt_set.prompts, key=lambda prompt: (prompt.frame, prompt.id)):
            shape = prompt.mask and prompt.mask.counts, prompt.box, prompt.points
            hasher.update(msgspec.json.encode((prompt.id, prompt.frame, shape), enc_hook=float))
        return hasher.hexdigest()


def _normalize_settings(settings: Settings) -> dict[str, Any]:
    """Return `settings` as JSON values by option name, without paths, which digests replace."""
    fields = asdict(settings) | {"classes": sorted(set(settings.classes))}
    del fields["model"], fields["labels"], fields["objects"], fields["examples"]
    return fields | {"object": list(settings.objects), "example": list(settings.example)}
