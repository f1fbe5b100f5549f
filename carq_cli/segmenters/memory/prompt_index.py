"""A video's prompts, indexed by frame and by object."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence

from carq_cli.prompts import Prompt


class PromptIndex:
    def __init__(self, prompts: Iterable[Prompt]) -> None:
        self._by_frame: dict[int, list[Prompt]] = defaultdict(list)
        self._by_id: dict[int, list[Prompt]] = defaultdict(list)
        for prompt in sorted(prompts, key=lambda prompt: (prompt.frame, prompt.id)):
            self._by_frame[prompt.frame].append(prompt)
            self._by_id[prompt.id].append(prompt)
        self.frame_indices = list(self._by_frame)
        """Of the frames that have a prompt, ascending."""

    def get_frame_prompts(self, frame_index: int) -> Sequence[Prompt]:
        """Return the prompts in one frame, ordered by id."""
        return self._by_frame.get(frame_index, ())

    def find_previous_prompt(self, id: int, frame_index: int) -> Prompt | None:
        """Return the last prompt of object `id` before `frame_index`, or None if there is none."""
        position = bisect_left(self._by_id[id], frame_index, key=lambda prompt: prompt.frame)
        return self._by_id[id][position - 1] if position else None

    def find_next_restart(self, id: int, frame_index: int) -> float:
        """Return the frame index of the first prompt of object `id` after `frame_index`.

        Returns infinity if there is none, or if it has only clicks and so needs the object's
        memory.
        """
        prompts = self._by_id[id]
        position = bisect_right(prompts, frame_index, key=lambda prompt: prompt.frame)
        if position == len(prompts) or prompts[position].is_ambiguous:
            return math.inf
        return prompts[position].frame
