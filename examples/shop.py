"""The application that the support example is embedded in: orders and refunds in a SQLite file."""

import sqlite3
from contextlib import closing
from typing import Any


class Shop:
    def __init__(self, path: str = "shop.db") -> None:
        self.path = path
        self._sql("CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, item TEXT, price REAL)")
        self._sql("CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id TEXT, amount REAL)")
        self._sql("INSERT OR IGNORE INTO orders VALUES ('41', 'mug', 12), ('42', 'desk lamp', 180)")

    def find(self, order_id: str) -> dict[str, Any]:
        refunded = "SELECT total(amount) FROM refunds WHERE order_id = orders.id"
        for item, price, total in self._sql(f"SELECT item, price, ({refunded}) FROM orders WHERE id = ?", order_id):
            return {"item": item, "price": price, "refunded": total}
        raise LookupError(f"There is no order {order_id}.")

    def refund(self, order_id: str, amount: float, key: str) -> str:
        order = self.find(order_id)
        if not 0 < amount <= order["price"] - order["refunded"]:
            raise ValueError(f"Only {order['price'] - order['refunded']:g} can be refunded.")
        self._sql("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", key, order_id, amount)
        return f"Refunded {amount:g} on order {order_id}."

    def _sql(self, sql: str, *parameters: object) -> list[Any]:
        with closing(sqlite3.connect(self.path)) as db, db:
            return db.execute(sql, parameters).fetchall()
