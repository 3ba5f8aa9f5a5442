"""The server's database, on SQLite or PostgreSQL.

Start with `interface`, which says what a store does, and `schema`, which has the tables. Both
databases read through `queries` and write the rows that `rows` makes. `sqlite` and `postgres` add
what is particular to each.
"""
