"""Uses the demo's shop through PyMySQL with its default settings."""

import sys
from decimal import Decimal

import pymysql


def main(port: int) -> None:
    connection = pymysql.connect(
        host="127.0.0.1", port=port, user="app", password="app", database="commerce"
    )
    cursor = connection.cursor()
    email = "zoë'\\@example.com"
    cursor.execute("insert into customer (email) values (%s)", (email,))
    customer = cursor.lastrowid
    orders = [(1, "tea", 7), (4, "mug", 7), (customer, "pot", 7)]
    insert = "insert into orders (customer_id, sku, quantity) values (%s, %s, %s)"
    assert cursor.executemany(insert, orders) == 3
    connection.commit()

    assert cursor.execute("delete from orders where quantity = 7") == 3
    connection.rollback()
    cursor.execute("select customer_id, sku, quantity from orders where quantity = 7")
    assert sorted(cursor.fetchall()) == orders
    cursor.execute(
        "select email, sum(quantity * price) from customer c"
        " join orders on customer_id = c.id join product using (sku)"
        " where c.id = %s group by email",
        (customer,),
    )
    assert cursor.fetchall() == ((email, Decimal("209.30")),)
    connection.close()
    print("done")


if __name__ == "__main__":
    main(int(sys.argv[1]))
