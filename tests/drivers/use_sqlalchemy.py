"""Reflects the demo's sharded shop with SQLAlchemy, and uses it through the ORM."""

import sys

import sqlalchemy as sa
from sqlalchemy.ext.automap import automap_base
from sqlalchemy.orm import Session, joinedload, subqueryload


def main(port: int) -> None:
    engine = sa.create_engine(f"mysql://app:app@127.0.0.1:{port}/commerce")
    base = automap_base()
    base.prepare(autoload_with=engine)
    customer, order = base.classes.customer, base.classes.orders
    keys = sa.inspect(engine).get_foreign_keys("orders")
    assert sorted(key["referred_table"] for key in keys) == ["customer", "product"]

    review = sa.Table(
        "review",
        base.metadata,
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("author", sa.BigInteger, index=True),
        sa.Column("details", sa.JSON),
    )
    base.metadata.create_all(engine)

    with Session(engine) as session:
        people = [customer(email=f"{n}@x", city="Turku") for n in range(6)]
        for number, person in enumerate(people):
            person.orders_collection.append(order(sku="tea", quantity=number + 1))
        session.add_all(people)
        session.commit()
        ids = [person.id for person in people]

        in_turku = sa.select(customer).where(customer.city == "Turku")
        page = in_turku.order_by(customer.id.desc()).limit(3).offset(1)
        for load in (joinedload, subqueryload):
            session.expunge_all()
            query = page.options(load(customer.orders_collection))
            found = session.scalars(query).unique().all()
            assert [one.orders_collection[0].quantity for one in found] == [5, 4, 3]
        assert session.query(customer).filter_by(city="Turku").count() == 6

        rows = [{"author": id, "details": {"stars": id % 2}} for id in ids]
        session.execute(review.insert(), rows)
        stars = sa.select(sa.func.sum(review.c.details["stars"].as_integer()))
        joined = stars.join_from(review, customer, customer.id == review.c.author)
        assert session.scalar(joined) == 3

        found[0].city = "Oulu"
        buyers = sa.select(order.customer_id).where(order.quantity > 3)
        result = session.execute(review.delete().where(review.c.author.in_(buyers)))
        assert result.rowcount == 3
        session.rollback()
        assert session.query(customer).filter_by(city="Oulu").count() == 0
    review.drop(engine)
    print("done")


if __name__ == "__main__":
    main(int(sys.argv[1]))
