"""Runs passes on a runner directly, without a block manager."""

from dataclasses import replace

from specserve.runtime.engine.runner import pages_for


class Slotted:
    """A runner whose pages are dealt out to its slots in turn, so that no sequence's pages lie in order."""

    def __init__(self, runner):
        vars(self)["runner"] = runner

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def __setattr__(self, name, value):
        setattr(self.runner, name, value)

    def table(self, slot):
        return range(slot, self.pages - self.pages % self.slots, self.slots)[::-1]

    def paged(self, segments):
        return [replace(segment, pages=self.table(segment.slot)) for segment in segments]

    def run(self, segments):
        return self.runner.run(self.paged(segments))

    def forward(self, segments):
        return self.runner.forward(self.paged(segments))

    def keep(self, slot, start, entries):
        self.runner.keep(slot, self.table(slot), start, entries)

    def hidden_states(self, spans):
        return self.runner.hidden_states([(self.table(slot), start, end) for slot, start, end in spans])

    def copy_prefix(self, source, destination, length):
        count = pages_for(length, self.page_size)
        self.runner.copy_pages(self.table(source)[:count], self.table(destination)[:count])
