"""Uses the demo's shop through Connector/Python and through mysqlclient."""

import sys
from decimal import Decimal

import mysql.connector
import MySQLdb

BY_CITY = (
    "select city, count(*), sum(quantity * price) from customer c"
    " join orders on customer_id = c.id join product using (sku)"
    " where quantity >= %s group by city order by city"
)
SAME_SKU = (
    "select count(*) from orders a join orders b using (sku) where a.quantity = %s"
    " and b.quantity = %s"
)


def use(connection, cursor) -> None:
    cursor.execute(
        "insert into customer (email, city) values (%s, %s)", ("zoë@x", "Åre")
    )
    customer = cursor.lastrowid
    orders = [(customer, "tea", 70), (customer, "mug", 70), (4, "tea", 70)]
    cursor.executemany(
        "insert into orders (customer_id, sku, quantity) values (%s, %s, %s)", orders
    )
    connection.commit()
    cursor.execute(BY_CITY, (70,))
    assert list(cursor.fetchall()) == [
        ("Åre", 2, Decimal("1155.00")),
        ("Lisbon", 1, Decimal("315.00")),
    ]
    cursor.execute(SAME_SKU, (70, 70))
    assert list(cursor.fetchall()) == [(5,)]
    cursor.execute("delete from orders where quantity = %s order by id limit 9", (70,))
    assert cursor.rowcount == 3
    cursor.execute("delete from customer where email = %s", ("zoë@x",))
    connection.commit()
    connection.close()


def main(port: int) -> None:
    login = {
        "host": "127.0.0.1",
        "port": port,
        "user": "app",
        "password": "app",
        "database": "commerce",
    }
    for prepared in (False, True):
        connection = mysql.connector.connect(**login)
        use(connection, connection.cursor(prepared=prepared))
    connection = MySQLdb.connect(**login)
    use(connection, connection.cursor())
    print("done")


if __name__ == "__main__":
    main(int(sys.argv[1]))
