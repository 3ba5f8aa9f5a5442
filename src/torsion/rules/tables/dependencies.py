"""The table of which jobs wait for which, and of the news that has yet to reach them.

A job that waits is a child, and the job or element that it waits for is its parent.
"""

from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping

from torsion.model.job import Dependency, Job
from torsion.model.ranges import Ranges
from torsion.model.run import Run

# The numbers of the jobs that wait, as a set that keeps its order.
Children = dict[int, None]


class DependencyTable:
    """The unmet dependencies. Children that share one are grouped, so it is judged only once.

    News passes through two queues: first the parents that have changed, and then the dependencies
    that those changes have decided. `rules.jobs.dependencies.settle` works through both.

    The arrays that follow another array with `aftercorr` are kept apart, with a queue of their own.
    """

    def __init__(self) -> None:
        # By the parent's number, and then by its element.
        self._by_parent: dict[int, dict[int | None, dict[Dependency, Children]]] = {}
        # By number and element: the parents that have changed, each with its latest run.
        self._changed: OrderedDict[tuple[int, int | None], tuple[Job, Run | None]] = OrderedDict()
        # By dependency: whether it is met or never can be, and the children that are yet to hear.
        self._decided: OrderedDict[Dependency, tuple[bool, deque[int]]] = OrderedDict()
        # By child: how many of the dependencies that its record still lists are met.
        self._met_but_listed: dict[int, int] = {}
        self._followers: dict[int, Children] = {}  # By the number of the array that they follow.
        # By number: the followed arrays, each with the positions that have ended since last time.
        self._ended: dict[int, tuple[Job, Ranges]] = {}
        self.work_in_batch = 0  # How much work `settle` has done for the batch that is filling.

    def __bool__(self) -> bool:
        return bool(self._by_parent or self._followers)

    def __contains__(self, parent: int) -> bool:
        return parent in self._by_parent or parent in self._followers

    @property
    def has_news(self) -> bool:
        return bool(self._changed or self._decided or self._ended)

    def add(self, dependency: Dependency, child: int) -> None:
        by_element = self._by_parent.setdefault(dependency.number, {})
        by_element.setdefault(dependency.element, {}).setdefault(dependency, {})[child] = None

    def remove(self, dependency: Dependency, child: int) -> bool:
        """Removes one child's dependency, and returns whether the child was waiting for it."""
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
        """Removes a child, and leaves only the dependencies that were never met in its record."""
        unmet = [dependency for dependency in child.awaits if self.remove(dependency, child.number)]
        child.awaits = tuple(unmet)
        self._met_but_listed.pop(child.number, None)

    def mark_met(self, dependency: Dependency, child: int) -> int:
        """Removes a met dependency. Returns how many met ones the child's record still lists."""
        self.remove(dependency, child)
        count = self._met_but_listed[child] = self._met_but_listed.get(child, 0) + 1
        return count

    def unlist_met(self, child: Job) -> None:
        """Removes the dependencies that are met from the child's record."""
        child.awaits = tuple(self.unmet(child))
        self._met_but_listed.pop(child.number, None)

    def unmet(self, child: Job) -> Iterator[Dependency]:
        """Yields what a job still waits for. The job's record may be a copy from the store."""
        if child.number not in self._met_but_listed:
            return iter(child.awaits)
        return (dependency for dependency in child.awaits if self.waits(child.number, dependency))

    def waits(self, child: int, dependency: Dependency) -> bool:
        return child in self._groups(dependency.number, dependency.element).get(dependency, ())

    def of(self, parent: int, element: int | None) -> Mapping[Dependency, Children]:
        """Returns the unmet dependencies on a job or on one element, each with its children."""
        return self._groups(parent, element)

    def awaited_elements(self, parent: int) -> Collection[int | None]:
        """Returns the parent's elements that some child waits for. None is the job as a whole."""
        return self._by_parent.get(parent, {}).keys()

    def parents(self) -> Collection[int]:
        return self._by_parent.keys() | self._followers.keys()

    def all_children(self, parent: int) -> Iterator[Children]:
        for groups in self._by_parent.get(parent, {}).values():
            yield from groups.values()
        yield self.followers_of(parent)

    def add_follower(self, parent: int, child: int) -> None:
        self._followers.setdefault(parent, {})[child] = None

    def remove_follower(self, parent: int, child: int) -> None:
        followers = self.followers_of(parent)
        followers.pop(child, None)
        if not followers:
            self._followers.pop(parent, None)

    def followers_of(self, parent: int) -> Children:
        return self._followers.get(parent) or {}

    def announce_ends(self, parent: Job, positions: Ranges) -> None:
        """Queues the positions of an array's elements that have ended, if the array is followed."""
        if parent.number in self._followers:
            _, earlier = self._ended.get(parent.number, (parent, Ranges()))
            self._ended[parent.number] = (parent, earlier | positions)

    def pop_ends(self) -> tuple[Job, Ranges] | None:
        """Takes the oldest news for followers: an array, and the positions that have ended."""
        return self._ended.pop(next(iter(self._ended))) if self._ended else None

    def announce(self, parent: Job, element: int | None, run: Run | None) -> None:
        """Queues a job or element that has changed, if some child waits for it."""
        if element in self._by_parent.get(parent.number, ()):
            _, earlier_run = self._changed.get((parent.number, element), (parent, None))
            self._changed[parent.number, element] = (parent, run or earlier_run)

    def announce_run(self, parent: Job, run: Run) -> None:
        """Queues the element whose run has begun or ended, and its job as a whole."""
        if parent.number in self._by_parent:
            self.announce(parent, run.element, run)
            self.announce(parent, None, run)
        if parent.number in self._followers and parent.array and run.outcome:
            self.announce_ends(parent, parent.array.positions_of([run.element]))

    def pop_changed_parent(self) -> tuple[Job, int | None, Run | None] | None:
        """Takes the oldest announcement: the job, the element and the latest run."""
        if not self._changed:
            return None
        (_, element), (parent, run) = self._changed.popitem(last=False)
        return parent, element, run

    def decide(self, dependency: Dependency, *, met: bool) -> None:
        """Queues the news that a dependency is met, or never can be, for all its children."""
        if children := self._groups(dependency.number, dependency.element).get(dependency):
            self._decided[dependency] = (met, deque(sorted(children)))

    def is_decided(self, dependency: Dependency) -> bool:
        return dependency in self._decided

    def pop_decision(self) -> tuple[Dependency, bool, int]:
        """Takes the next news for a child: the dependency, whether it is met, and the child."""
        dependency, (met, children) = next(iter(self._decided.items()))
        child = children.popleft()
        if not children:
            del self._decided[dependency]
        return dependency, met, child

    def _groups(self, parent: int, element: int | None) -> dict[Dependency, Children]:
        return self._by_parent.get(parent, {}).get(element) or {}
