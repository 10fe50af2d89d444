"""The editor in which a message of `chat` is typed, pasted or recalled."""

import asyncio
import stat
from collections.abc import Sequence
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session, get_app
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from ..progress import say

# Not every terminal marks a paste, so an Enter counts as pasted if more text follows it within this time.
_PASTE_SECONDS = 0.05


class Editor:
    def __init__(self, commands: Sequence[str], history: Path | None) -> None:
        self._output = create_output(always_prefer_tty=True)  # If standard output is a file, this is standard error.
        with create_app_session(output=self._output):
            self._session = PromptSession[str](
                "> ",
                multiline=True,
                prompt_continuation=". ",
                key_bindings=_keys(commands),
                completer=WordCompleter(list(commands), sentence=True),
                complete_style=CompleteStyle.READLINE_LIKE,
                complete_while_typing=False,
                enable_suspend=True,
                history=_history(history),
            )

    def read(self) -> str:
        with create_app_session(output=self._output):
            return self._session.prompt()


def _keys(commands: Sequence[str]) -> KeyBindings:
    keys, editing = KeyBindings(), has_focus(DEFAULT_BUFFER)

    @Condition
    def begins_a_command() -> bool:
        text = get_app().current_buffer.text
        return bool(text) and any(command.startswith(text) for command in commands)

    @keys.add("enter", filter=editing)
    @keys.add("c-j", filter=editing)  # An Enter that is pressed during an answer arrives as a line feed.
    def enter(event: KeyPressEvent) -> None:
        if [press.data for press in (*event.previous_key_sequence, *event.key_sequence)] != ["\r", "\n"]:
            buffer, before = event.current_buffer, event.current_buffer.document
            buffer.insert_text("\n")
            event.app.create_background_task(_send_unless_pasted(buffer, before, buffer.document))

    @keys.add("escape", "enter", filter=editing)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab", filter=editing & ~begins_a_command)
    def tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    return keys


async def _send_unless_pasted(buffer: Buffer, before: Document, after: Document) -> None:
    await asyncio.sleep(_PASTE_SECONDS)
    if buffer.text != after.text or get_app().is_done:
        return
    buffer.document = before
    if before.text_before_cursor.endswith("\\"):
        buffer.delete_before_cursor()
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


def _history(path: Path | None) -> History:
    if path:
        try:
            return _PrivateHistory(path.expanduser())
        except OSError as error:
            _warn(path, error)
    return InMemoryHistory()


class _PrivateHistory(FileHistory):
    """A file that only its owner can read. The chat goes on if the disk fills."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        if stat.S_ISREG(path.stat().st_mode):  # /dev/null keeps its mode.
            path.chmod(0o600)
        super().__init__(path)
        self._path, self._has_failed = path, False

    def store_string(self, string: str) -> None:
        try:
            if not self._has_failed:
                self._path.touch(0o600)  # The file may have been deleted during the chat.
                super().store_string(string)
        except OSError as error:
            self._has_failed = True
            _warn(self._path, error)


def _warn(path: Path, error: OSError) -> None:
    say(f"Warning: Cannot keep the history in {path}: {error.strerror}. It lasts only until you leave.")
