"""Invented ships, people and towns, with questions about them whose answers are computed from the data."""

import random
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import Any

from attrs import frozen

from fsm_agent.toolkit.tool import Tool
from fsm_agent.tools import calculator, folder_search, sql_database

SIZE = 24
STARTS = "Bal Cor Dun Fen Gar Hal Jor Kel Lun Mar Nor Pel Ros Tal Vor Wen".split()  # noqa: SIM905
ENDS = {
    "tune": "dak vik mir tho zan bek lup rin gos".split(),  # noqa: SIM905
    "report": "dun vex mok tiv zul bar lop ret gam".split(),  # noqa: SIM905
}
"""No ending is in both sets, so no name is either."""
ABOUT_NOTES = (
    "Search notes by the name of a person or town: a captain's birthplace and pay, the ship that a merchant owns, "
    "a town's mayor and population."
)
ABOUT_DATABASE = "Look up the captain, home port or tonnage of a ship with one SQLite query."
NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")
LIST_MARKER = re.compile(r"^\W*(?:step )?\d[.):]\W", re.I | re.MULTILINE)


@frozen
class Town:
    name: str
    mayor: str
    population: int


@frozen
class Captain:
    name: str
    born: Town
    pay: int


@frozen
class Ship:
    name: str
    owner: str
    captain: Captain
    port: Town
    tonnage: int


@frozen
class Question:
    """`via` holds the results that lead to the answer."""

    text: str
    answer: str | int
    via: tuple[str | int, ...]


def birthplace_of_captain(ship: Ship) -> Question:
    text = f"Look up the captain of the ship {ship.name} in the database, then search the notes for that captain."
    return Question(f"{text} Where was the captain born?", ship.captain.born.name, (ship.captain.name,))


def population_of_birthplace(ship: Ship) -> Question:
    town = ship.captain.born
    text = f"Search the notes for the town where captain {ship.captain.name} was born, then search for that town."
    return Question(f"{text} What is its population?", town.population, (town.name,))


def tonnage_by_owner(ship: Ship) -> Question:
    text = f"Search the notes for the ship that {ship.owner} owns, then look that ship up in the database."
    return Question(f"{text} What is its tonnage?", ship.tonnage, (ship.name,))


def pay_over_months(ship: Ship) -> Question:
    captain, months = ship.captain, 13 + ship.tonnage % 7
    text = (
        f"Search the notes for the monthly pay of captain {captain.name}, then calculate the pay for {months} months."
    )
    return Question(f"{text} How much is it?", captain.pay * months, (captain.pay,))


def mayor_of_port(ship: Ship) -> Question:
    text = f"Look up the home port of the ship {ship.name} in the database, then search the notes for that town."
    return Question(f"{text} Who is its mayor?", ship.port.mayor, (ship.port.name,))


def captain_by_owner(ship: Ship) -> Question:
    text = f"Search the notes for the ship that {ship.owner} owns, then look that ship up in the database."
    return Question(f"{text} Who is its captain?", ship.captain.name, (ship.name,))


def tonnage_with_no_steps(ship: Ship) -> Question:
    return Question(f"What is the tonnage of the ship that the merchant {ship.owner} owns?", ship.tonnage, (ship.name,))


def population_of_two(ship: Ship) -> Question:
    one, other = ship.port, ship.captain.born
    text = f"Search the notes for the populations of {one.name} and {other.name}, then multiply them."
    return Question(
        f"{text} What is the product?", one.population * other.population, (one.population, other.population)
    )


def pay_by_tonnage(ship: Ship) -> Question:
    text = f"Find the captain of the ship with a tonnage of {ship.tonnage} in the database, then search the notes."
    return Question(f"{text} What is that captain paid a month?", ship.captain.pay, (ship.name, ship.captain.name))


def ship_by_mayor(ship: Ship) -> Question:
    text = f"Search the notes for the town whose mayor is {ship.port.mayor}, then query the database."
    return Question(f"{text} Which ship has that town as its home port?", ship.name, (ship.port.name,))


def mayor_of_captains_birthplace(ship: Ship) -> Question:
    captain = ship.captain
    text = (
        f"Look up the captain of the ship {ship.name} in the database, search the notes for the town where that "
        "captain was born, then search for that town. Who is its mayor?"
    )
    return Question(text, captain.born.mayor, (captain.name, captain.born.name))


Shape = Callable[[Ship], Question]
TUNED: tuple[Shape, ...] = (
    birthplace_of_captain,
    population_of_birthplace,
    tonnage_by_owner,
    pay_over_months,
    mayor_of_port,
    captain_by_owner,
)
UNSEEN: tuple[Shape, ...] = (population_of_two, pay_by_tonnage, ship_by_mayor, mayor_of_captains_birthplace)
SETS = {"tune": TUNED * 4, "report": (*TUNED, tonnage_with_no_steps, *UNSEEN) * 3}


class World:
    """The same name gives the same world."""

    def __init__(self, name: str) -> None:
        rng = random.Random(name)
        self.names = [start + end for start, end in product(STARTS, ENDS[name])]
        names = iter(rng.sample(self.names, len(self.names)))
        numbers = iter(rng.sample(range(1_000, 10_000), 3 * SIZE))
        self.towns = [Town(next(names), next(names), next(numbers)) for _ in range(SIZE)]
        captains = [Captain(next(names), town, next(numbers)) for town in self.towns[1:] + self.towns[:1]]
        self.ships = [
            Ship(next(names), next(names), captain, port, next(numbers))
            for captain, port in zip(captains, self.towns, strict=True)
        ]
        shapes = SETS[name]
        ships = {shape: iter(rng.sample(self.ships, SIZE)) for shape in dict.fromkeys(shapes)}
        self.questions = [(shape, shape(next(ships[shape]))) for shape in shapes]

    def tools(self, folder: Path) -> list[Tool[..., Any]]:
        """Write the notes and the database into an empty folder. No fact is in both."""
        notes, database = folder / "notes", folder / "ships.db"
        notes.mkdir()
        for name, text in self._notes():
            (notes / f"{name}.md").write_text(text, encoding="utf-8")
        with closing(sqlite3.connect(database)) as db, db:
            db.execute("CREATE TABLE ships (name TEXT, captain TEXT, home_port TEXT, tonnage INTEGER)")
            rows = [(ship.name, ship.captain.name, ship.port.name, ship.tonnage) for ship in self.ships]
            db.executemany("INSERT INTO ships VALUES (?, ?, ?, ?)", rows)
        return [
            folder_search(notes, max_results=2, description=ABOUT_NOTES),
            sql_database(database, description=ABOUT_DATABASE),
            calculator,
        ]

    def _notes(self) -> Iterator[tuple[str, str]]:
        for town in self.towns:
            yield (
                town.name,
                f"The town of {town.name} has a population of {town.population}. Its mayor is {town.mayor}.",
            )
        for ship in self.ships:
            who = ship.captain
            yield who.name, f"Captain {who.name} was born in the town of {who.born.name} and is paid {who.pay} a month."
            yield ship.owner, f"The merchant {ship.owner} owns the ship {ship.name}."

    def values(self, text: str) -> set[str | float]:
        """The numbers in a text, and the names of this world."""
        words = set(re.findall(r"[a-z]+", text.lower()))
        return {name for name in self.names if name.lower() in words} | numbers_in(text)

    def is_right(self, question: Question, answer: str) -> bool:
        """It gives the value, offers no alternative, and has no name or number but those that lead to the value."""
        stated = self.values(answer) - self.values(question.text) - set(question.via)
        return stated == {question.answer} and not re.search(r"\bor\b", answer, re.I)


def numbers_in(text: str) -> set[float]:
    return {float(number.replace(",", "")) for number in NUMBER.findall(LIST_MARKER.sub("", text))}
