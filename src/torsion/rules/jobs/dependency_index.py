"""The index of which jobs wait for which, and the news that has yet to reach those that wait."""

from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping

from torsion.model.job import Dependency, Job
from torsion.model.run import Run

# The numbers of the jobs that wait, as a set that keeps its order.
Children = dict[int, None]


class DependencyIndex:
    """Jobs that have the same dependency are grouped, so that it is judged once for all of them."""

    def __init__(self) -> None:
        # By the parent's number, then its element. Only dependencies that are not met yet.
        self._by_parent: dict[int, dict[int | None, dict[Dependency, Children]]] = {}
        # By number and element: the parents that have changed, each with its latest run.
        self.changed: OrderedDict[tuple[int, int | None], tuple[Job, Run | None]] = OrderedDict()
        # Whether each is met or never can be, and the children that have yet to learn so.
        self.decided: OrderedDict[Dependency, tuple[bool, deque[int]]] = OrderedDict()
        # By child: how many of the dependencies that its record lists are met.
        self.met_but_listed: dict[int, int] = {}

    def __bool__(self) -> bool:
        return bool(self._by_parent)

    def __contains__(self, parent: int) -> bool:
        return parent in self._by_parent

    @property
    def has_news(self) -> bool:
        return bool(self.changed or self.decided)

    def add(self, dependency: Dependency, child: int) -> None:
        by_element = self._by_parent.setdefault(dependency.number, {})
        by_element.setdefault(dependency.element, {}).setdefault(dependency, {})[child] = None

    def remove(self, dependency: Dependency, child: int) -> bool:
        """Returns whether the child was waiting for it."""
        groups = self._groups(dependency.number, dependency.element)
        children = groups.get(dependency)
        if children is None or child not in children:
            return False
        del children[child]
        if not children:
            del groups[dependency]
        if not groups:
            by_element = self._by_parent[dependency.number]
            del by_element[dependency.element]
            if not by_element:
                del self._by_parent[dependency.number]
        return True

    def remove_child(self, child: Job) -> None:
        """Leaves its record with just the dependencies that were never met."""
        unmet = [dependency for dependency in child.awaits if self.remove(dependency, child.number)]
        child.awaits = tuple(unmet)
        self.met_but_listed.pop(child.number, None)

    def waits(self, child: int, dependency: Dependency) -> bool:
        return child in self._groups(dependency.number, dependency.element).get(dependency, ())

    def of(self, parent: int, element: int | None) -> Mapping[Dependency, Children]:
        return self._groups(parent, element)

    def awaited_elements(self, parent: int) -> Collection[int | None]:
        """None stands for the job as a whole."""
        return self._by_parent.get(parent, {}).keys()

    def parents(self) -> Collection[int]:
        return self._by_parent.keys()

    def all_children(self, parent: int) -> Iterator[Children]:
        for groups in self._by_parent.get(parent, {}).values():
            yield from groups.values()

    def announce(self, parent: Job, element: int | None, run: Run | None) -> None:
        """Has the dependants of this job or element look again."""
        if element in self._by_parent.get(parent.number, ()):
            _, earlier_run = self.changed.get((parent.number, element), (parent, None))
            self.changed[parent.number, element] = (parent, run or earlier_run)

    def decide(self, dependency: Dependency, *, met: bool) -> None:
        if children := self._groups(dependency.number, dependency.element).get(dependency):
            self.decided[dependency] = (met, deque(sorted(children)))

    def _groups(self, parent: int, element: int | None) -> dict[Dependency, Children]:
        by_element = self._by_parent.get(parent)
        return (by_element and by_element.get(element)) or {}
