"""Parses each option of `carq edit` into an edit command."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from carq_cli.cli.terminal import print_notice
from carq_cli.editing import commands
from carq_cli.errors import UsageError
from carq_cli.prompts import parse_object_spec, parse_prompt_spec

_INTEGER = r"\s*([0-9]{1,9})\s*"
_TRACK_RANGE = f"{_INTEGER}(?:@{_INTEGER}(?:-{_INTEGER})?)?"


def parse_edit_option(option: str, value: str) -> commands.EditCommand:
    """Return the command for `--option value`. Raise `UsageError` if `value` is malformed."""

    def require_match(pattern: str, expected: str, text: str = value) -> re.Match[str]:
        """Return the full match of `pattern` on `text`, or raise `UsageError` naming `expected`."""
        if not (match := re.fullmatch(pattern, text, re.DOTALL)):
            raise UsageError(f"--{option} {value}: expected {expected}")
        return match

    def parse_bounds(match: re.Match[str]) -> list[int]:
        """Return the first and last frame of the `_TRACK_RANGE` in `match`, if it has frames."""
        bounds = [int(match[2]), int(match[3] or match[2])] if match[2] else []
        if bounds != sorted(bounds):
            raise UsageError(f"--{option} {value}: the first frame is after the last")
        return bounds

    match option:
        case "rename":
            match = require_match(r"(.*?\S)\s*=\s*(\S.*)", "ID=CLASS or OLDCLASS=NEWCLASS")
            if re.fullmatch(_INTEGER, match[1]):
                return commands.Rename(int(match[1]), match[2])
            return commands.RenameClass(match[1], match[2])
        case "merge":
            require_match(rf"{_INTEGER}(,{_INTEGER})+", "two or more ids, such as 2,5")
            id, *other_ids = map(int, value.split(","))
            return commands.Merge(id, other_ids)
        case "split" | "confirm":
            match = require_match(f"{_INTEGER}@{_INTEGER}", "ID@FRAME, such as 3@120")
            id, frame = map(int, match.groups())
            return commands.Split(id, frame) if option == "split" else commands.Confirm(id, frame)
        case "swap":
            match = require_match(f"{_INTEGER},{_INTEGER}@{_INTEGER}", "A,B@FRAME, such as 2,5@120")
            return commands.Swap(*map(int, match.groups()))
        case "raise" | "lower":
            id = int(require_match(_INTEGER, "a track's id")[1])
            return commands.Raise(id) if option == "raise" else commands.Lower(id)
        case "find":
            return commands.Find(int(require_match(_INTEGER, "a track's id")[1]))
        case "spread":
            pattern = f"{_INTEGER}@{_INTEGER}(?::(?:{_INTEGER})?-(?:{_INTEGER})?)?"
            match = require_match(pattern, "ID@FRAME or ID@FRAME:FIRST-LAST, such as 3@50:50-90")
            first, last = (int(bound) if bound else None for bound in match.group(3, 4))
            return commands.Spread(int(match[1]), int(match[2]), first, last)
        case "delete":
            match = require_match(_TRACK_RANGE, "ID or ID@FIRST-LAST")
            return commands.Delete(int(match[1]), *parse_bounds(match))
        case "set":
            expected = "ID[@FIRST-LAST]:KEY=VALUE, such as 3@10-20:occluded=true"
            match = require_match(rf"{_TRACK_RANGE}:(\s*[^=\s][^=]*)=(.*)", expected)
            return commands.SetAttribute(int(match[1]), match[4], match[5], *parse_bounds(match))
        case "add-class":
            return commands.AddClass(value)
        case "class-color":
            match = require_match(r"(.*\S)\s*=([^=]*)", "CLASS=#RRGGBB")
            return commands.SetClassColor(match[1], match[2].strip())
        case "remove-class":
            return commands.RemoveClass(value)
        case "add":
            return commands.Add(*parse_object_spec("--add", value, 0))
        case "fix":
            name, prompt = parse_prompt_spec("--fix", value)
            id = int(require_match(_INTEGER, "a track's id before the @", name)[1])
            return commands.Fix(replace(prompt, id=id))
        case "labels":
            return commands.ApplyLabels(Path(value), cache(print_notice))
    return commands.Refine()
