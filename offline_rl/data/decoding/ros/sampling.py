"""From a bag's topics, each at its own rate, to rows of steps."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch, object_column
from offline_rl.core.errors import DataError
from offline_rl.data.decoding.fragments import CUT
from offline_rl.data.decoding.ros import fields, images, ticks
from offline_rl.data.decoding.ros.signals import Series, Signal
from offline_rl.data.decoding.ros.storage import SECOND, Bag
from offline_rl.data.read_state import Reading
from offline_rl.data.schema.column_names import ENDS, FLAGS
from offline_rl.data.schema.formula import Formula

_FEWEST_MESSAGES = 10
"""Between its pauses, on average, of a topic that is published at a rate."""


class Steps:
    """A column for each path that `--map` or `--reward` names, with the latest value at or before each tick."""

    def __init__(self, bag: Bag, reading: Reading) -> None:
        self.bag, self.reading, self.options = bag, reading, reading.options
        listed = ((role, x.split(",") if isinstance(x, str) else x) for role, x in self.options.columns.items())
        self.paths = {role: [path.strip() for path in paths] for role, paths in listed}
        self.formula = Formula(self.options.reward or "0")
        chosen = dict.fromkeys(itertools.chain(*self.paths.values(), self.formula.names))
        self.signals = {path: Signal(path, bag.topics) for path in chosen}
        self._listen()
        self.series: dict[str, list[Series]] = {}
        self.orders: dict[str, list[int]] = {}
        self.names: dict[str, tuple[str, ...]] = {}
        for path, signal in self.signals.items():
            series, self.orders[path], names = signal.series()
            self.series[path] = [self._without_missing(each, path) for each in series]
            self.names |= {path: tuple(names)} if names else {}
        self.events = set(self._of("rewards", *FLAGS))
        """The paths whose messages each count once, and are not held."""
        self.step = self._step()
        periods = self._periods()
        self.rate = ticks.rate(periods) if self.options.every is None else SECOND / self.step
        self.ticks = np.concatenate(periods)
        self.starts = np.isin(self.ticks, [period[0] for period in periods])

    def _of(self, *roles: str) -> list[str]:
        return [path for role in roles for path in self.paths.get(role, ())]

    def _listen(self) -> None:
        by_topic: dict[str, list[Signal]] = {}
        for signal in self.signals.values():
            by_topic.setdefault(signal.topic, []).append(signal)
        for message in self.bag.messages(by_topic):
            unpacked = self.bag.unpacked(message)
            for signal in by_topic[message.connection.topic]:
                try:
                    signal.add(message.time, unpacked)
                except DataError as error:
                    raise DataError(f"in {signal.path}, {error}") from None

    def _without_missing(self, series: Series, path: str) -> Series:
        if self.options.missing != "hold" or series.values.dtype.kind != "f":
            return series
        if not (sound := np.isfinite(series.values).all(axis=1)).any():
            raise DataError(f"no message of {path} is free of NaN. Choose among its entries with --map")
        self.reading.changes.add("missing values held", (~sound).sum(), path)
        return Series(series.times[sound], series.values[sound])

    # When

    def _step(self) -> int:
        """In nanoseconds. Without `--every`, each command is a step."""
        seconds, has_unit = self.options.interval
        if seconds and not has_unit:
            raise DataError(f"--every {self.options.every} needs a unit, as in 50ms")
        if seconds:
            return max(round(seconds * SECOND), 1)
        commands = [series.times for path in self._of("actions") for series in self.series[path]]
        if commands and all(np.array_equal(times, commands[0]) for times in commands):
            pauses, usual = np.diff(commands[0]), ticks.usual_interval(commands[0])
            if usual and np.mean(np.abs(pauses - usual) <= usual / 2) >= 0.9:
                return usual
        raise DataError("its actions do not come at one steady rate. Give the length of a step, as in --every 50ms")

    def _periods(self) -> list[np.ndarray]:
        """The ticks of each unbroken period."""
        held = [(path, each) for path, own in self.series.items() if path not in self.events for each in own]
        # Texts and flags are published when they change.
        paced = [(path, each.times) for path, each in held if each.values.dtype.kind not in "Ob"]
        paced = paced or [(path, each.times) for path, each in held]
        if self.options.missing == "hold":
            paced = [max(paced, key=lambda pair: len(pair[1]))]
        last_to_begin, start = max(((path, int(x.times[0])) for path, x in held), key=lambda pair: pair[1])
        first, stop = min(int(times[0]) for _, times in paced), max(int(x.times[-1]) for _, x in held) + 1
        usual = min(ticks.usual_interval(times) or np.inf for _, times in paced)
        if self.options.every is not None and self.step < 0.9 * usual < np.inf:
            raise DataError(f"--every {self.options.every} is shorter than any topic's interval, {usual / SECOND:g} s")
        self.reading.changes.add("steps dropped before a topic began", (start - first) // self.step, last_to_begin)
        periods = ticks.common([self._activity(path, times, stop) for path, times in paced], start, stop)
        if self.options.every is None:
            commands = np.unique(self.series[self._of("actions")[0]][0].times)
            found = [commands[slice(*np.searchsorted(commands, period))] for period in periods]
        else:
            found = [np.arange(*period, self.step) for period in periods]
        if not (found := [period for period in found if len(period)]):
            raise DataError(
                f"its topics are never all published at once: {last_to_begin} begins last, after "
                f"{(start - first) / SECOND:.3g} s. To repeat the last message of a silent topic, use --missing hold"
            )
        return found

    def _activity(self, path: str, times: np.ndarray, stop: int) -> ticks.Activity:
        activity = ticks.activity(times, self.step)
        ends_early = stop - times[-1] > ticks.OUTAGE * max(ticks.usual_interval(times), self.step)
        outages = len(activity.starts) - 1 + int(ends_early)
        if outages and self.options.missing == "refuse" and len(times) < _FEWEST_MESSAGES * len(activity.starts):
            raise DataError(
                f"{path} has {len(times):,} messages, and long pauses. If it is published only when it changes, use "
                "--missing hold. If it failed in those pauses, use --missing cut"
            )
        self.reading.changes.add("cuts where a topic fell silent", outages, path)
        return activity

    # What

    def table(self) -> Batch:
        """Every column but the pictures. The ticks that `--missing cut` drops are then gone."""
        batch = Batch({path: self._column(path) for path, signal in self.signals.items() if not signal.is_picture})
        batch["time"] = self.ticks / SECOND
        if self.options.missing == "cut":
            kept = np.ones(len(self.ticks), bool)
            for path, column in ((path, x) for path, x in batch.items() if x.dtype.kind == "f"):
                lacking = kept & ~np.isfinite(column).reshape(len(kept), -1).all(axis=1)
                self.reading.changes.add("rows dropped for lack of a value", lacking.sum(), path)
                kept &= ~lacking
            if not kept.any():
                raise DataError("every step has a NaN. Choose among the entries with --map")
            batch, self.ticks, self.starts = batch.rows(kept), self.ticks[kept], (self.starts | np.roll(~kept, 1))[kept]
        if self.options.reward:
            batch["rewards"] = self.formula(
                {path: self._single(batch, path) for path in self.formula.names}, batch.count
            )
        for path in self._of("eps_id"):  # an id must not join the two sides of an outage
            ids = batch[f"source_{path}"] = self._single(batch, path)
            self.starts[1:] |= ids[1:] != ids[:-1]
            batch[path] = object_column([f"{self.bag.name}:{number}" for number in self.starts.cumsum()])
        has_ended = np.any([np.zeros(batch.count, bool), *(batch[path] for path in self._of(*ENDS))], axis=0)
        for path in self._of("episode_starts") or ["episode_starts"]:
            batch[path] = self.starts | batch.get(path, False)
        return Batch(batch | {CUT: np.append(self.starts[1:], True) & ~has_ended})

    def _single(self, batch: Batch, path: str) -> np.ndarray:
        if path not in batch or batch[path].size != batch.count:
            raise DataError(f"{path} must be a single value. Leave out --map to list the fields")
        return batch[path].ravel()

    def _column(self, path: str) -> np.ndarray:
        if path in self.events:
            return self._summed(path) if path in self._of("rewards") else self._summed(path) != 0
        parts = [each.values[np.searchsorted(each.times, self.ticks, "right") - 1] for each in self.series[path]]
        if parts[0].dtype == object:
            return parts[0]
        column = np.concatenate(parts, axis=1)[:, self.orders[path]]
        is_vector = column.shape[1] > 1 or (column.dtype.kind == "f" and path in self._of("actions"))
        return column if is_vector else column[:, 0]

    def _summed(self, path: str) -> np.ndarray:
        """The messages from each tick until the next."""
        (times, values), *others = self.series[path]
        if others or values.shape[1:] != (1,):
            raise DataError(f"{path} must be a single number. Leave out --map to list the fields")
        rows = np.searchsorted(self.ticks, times, "right") - 1
        is_inside = (rows >= 0) & (times - self.ticks[rows] < ticks.OUTAGE * self.step)
        kept = is_inside if path in self._of("rewards") else rows >= 0  # an episode's end may be told late
        return np.bincount(rows[kept], values[kept, 0], len(self.ticks))

    def pictures(self) -> Iterator[dict[str, np.ndarray]]:
        """For each tick. Only the frames that a tick takes are decoded."""
        cameras = [signal for signal in self.signals.values() if signal.is_picture]
        messages = self.bag.messages({camera.topic for camera in cameras})
        following, frames = next(messages, None), dict[str, np.ndarray]()
        for tick in self.ticks.tolist():
            latest: dict[str, Any] = {}
            while following and following.time <= tick:
                latest[following.connection.topic], following = following, next(messages, None)
            for camera in (camera for camera in cameras if camera.topic in latest):
                frames[camera.path] = self._frame(camera, latest[camera.topic], frames.get(camera.path))
            yield dict(frames)

    def _frame(self, camera: Signal, message: Any, before: np.ndarray | None) -> np.ndarray:
        try:
            image, _ = fields.at(self.bag.unpacked(message), camera.field)
            if image is None:
                raise DataError("a message lacks the picture")
            frame = images.decoded(image, self.reading.limits)
            if before is not None and (before.shape, before.dtype) != (frame.shape, frame.dtype):
                raise DataError(f"the pictures change from {list(before.shape)} to {list(frame.shape)}")
        except DataError as error:
            raise DataError(f"in {camera.path}, {error}") from None
        return frame
