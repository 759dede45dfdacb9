"""Send the order to every node that lacks a result, then measure between them."""

import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from jido.errors import JidoError, UsageError, failing_to
from jido.fleet import between, hosts
from jido.fleet.connection import Cancelled, Connection, Lost, connect
from jido.fleet.engines import Access, access_to
from jido.fleet.hosts import save_roster
from jido.schema import store
from jido.schema.fleet import BETWEEN_FILE, Member, Order, Roster
from jido.schema.result import Result

_REFRESH_S = 0.25
_RANK_OPTIONS = ("--cpu", "--device=", "--timeout=")
_EXIT_DETAILS = {2: "a test failed", 3: "its gate failed"}

T = TypeVar("T")


class Dispatch:
    """`show` is called now and then on the calling thread, with what the whole fleet is doing."""

    def __init__(self, roster: Roster, folder: Path, show: Callable[[str], None]) -> None:
        self._roster, self._folder, self._show = roster, folder, show
        self._stop, self._saving, self._phase = threading.Event(), threading.Lock(), ""

    def _file(self, node: str) -> Path:
        return self._folder / hosts.file_name(node)

    def _has_result(self, node: str) -> bool:
        with suppress(JidoError):
            return store.load(self._file(node)).complete
        return False

    def run(self) -> None:
        roster = self._roster
        names = list(dict.fromkeys([*roster.nodes, *roster.reach.names]))
        lacking = [name for name in names if not self._has_result(name)]
        for name in names:
            if name in lacking:
                roster.nodes[name] = Member()
            elif roster.nodes.setdefault(name, Member()).state != "done":
                roster.nodes[name] = Member(state="done")
        pending = roster.between_nodes and len(names) != 1 and not (roster.between and not lacking)
        if names and not lacking and not pending:
            return
        with access_to(roster.reach, names if pending else lacking, self._show) as access:
            with failing_to(f"write {self._folder}", UsageError, "Choose another --output."):
                self._folder.mkdir(parents=True, exist_ok=True)
            try:
                todo = [name for name in access.names if name in lacking or not names]
                roster.nodes.update({name: Member() for name in todo})
                for name, why in access.unusable.items():
                    if name in lacking:
                        roster.nodes[name] = Member(state="lost", detail=why)
                self._save()
                self._for_each(todo, partial(self._visit, access), access.parallel)
                done = [name for name in access.names if roster.nodes[name].state == "done"]
                if pending and len(done) > 1 and set(done) != set(roster.between):
                    self._for_each([done], partial(self._between, access), 1)
            finally:
                for member in roster.nodes.values():
                    if member.state in ("waiting", "running"):
                        member.state, member.detail = "cancelled", None
                self._save()

    def _for_each(self, items: Sequence[T], work: Callable[[T], None], parallel: int) -> None:
        """On Ctrl-C it waits until every connection has told its node to stop."""
        with ThreadPoolExecutor(parallel) as pool:
            try:
                futures = [pool.submit(work, item) for item in items]
                while wait(futures, _REFRESH_S).not_done:
                    self._show(self._phase)
                for future in futures:
                    future.result()
                self._show(self._phase)
            except BaseException:
                self._stop.set()
                self._show("Cancelling the work on the nodes.")
                raise

    def _save(self) -> None:
        with self._saving:
            save_roster(self._roster, self._folder)

    def _visit(self, access: Access, node: str) -> None:
        roster, member = self._roster, self._roster.nodes[node]
        if self._stop.is_set():
            return
        member.state, member.detail = "running", "connecting"

        def note(text: str) -> None:
            member.detail = text.strip()

        with suppress(Cancelled), ExitStack() as stack:
            try:
                connection = stack.enter_context(connect(access.command(node), self._stop, note))
                member.detail = "starting"
                connection.give(roster.order, roster.reach)
                while "exit" not in (ending := connection.receive(roster.node_timeout_s)):
                    continue
                member.exit_code = ending["exit"]
                self._keep(node, ending["result"], connection.why_ended(ending["exit"]))
                member.state, member.detail = "done", _EXIT_DETAILS.get(ending["exit"])
            except Lost as lost:
                member.state, member.detail = "lost", str(lost)
            self._save()

    def _keep(self, node: str, text: str | None, why_ended: str) -> None:
        try:
            result = Result.model_validate_json(text) if text else None
        except ValidationError as error:
            raise Lost("its result is damaged, or from a later jido") from error
        if not (result and result.complete):
            raise Lost(why_ended)
        result.node = node
        store.save(result, self._file(node))

    def _between(self, access: Access, names: list[str]) -> None:
        roster, self._phase = self._roster, "Between nodes: connecting"
        chosen = [each for each in roster.order.arguments if each.startswith(_RANK_OPTIONS)]
        order = Order(arguments=["fleet", "rank", *chosen], cwd="/")
        interface = roster.reach.interface
        with suppress(Cancelled), ExitStack() as stack, ThreadPoolExecutor(access.parallel) as pool:
            connections: dict[str, Connection] = {}
            about: dict[str, dict[str, Any]] = {}

            def greet(node: str) -> None:
                try:
                    opened = connect(access.command(node), self._stop)
                    connections[node] = stack.enter_context(opened)
                    opened.give(order, roster.reach, talks=True)
                    opened.send({"address": access.address(node), "interface": interface})
                    about[node] = between.hear(opened)
                except Lost as lost:
                    roster.nodes[node].detail = f"left out between nodes: {lost}"

            def announce(doing: str) -> None:
                self._phase = f"Between nodes: {doing}"

            try:
                list(pool.map(greet, names))
            finally:  # Registered last, so that all nodes are told before any is waited for.
                for each in connections.values():
                    stack.callback(each.send, None)
            members = between.alike({name: about[name] for name in names if name in about})
            if len(members) > 1:
                result = store.load(self._file(members[0]))
                cases = between.measure(
                    [connections[n] for n in members], [about[n] for n in members], announce
                )
                result.run_id, result.kind, result.results = uuid.uuid4().hex, "run", list(cases)
                result.node = result.qualification = result.duration_s = None
                store.save(result, self._folder / BETWEEN_FILE)
                roster.between = members
