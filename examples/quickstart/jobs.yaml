# A plant nursery's exports, kept in a SQLite file. It needs no server:
#
#   tideload run examples/quickstart/jobs.yaml      once
#   tideload serve examples/quickstart/jobs.yaml    every minute
#
# Add a line to data/orders.csv, and the next run appends that order and no other.

connections:
  exports: ./data
  shop: ./shop.db

jobs:
  nursery:
    description: Plants and their orders, then the takings for each plant.
    schedule: "* * * * *"
    steps:
      plants:
        from: { connection: exports, files: plants.csv }
        to: { connection: shop, table: plants, mode: upsert, key: [code] }
      orders:
        from: { connection: exports, files: orders.csv, incremental: ordered_at }
        to: { connection: shop, table: orders, mode: append }
      takings:
        after: [plants, orders]
        from:
          connection: shop
          query: |
            select name, sum(quantity) as sold, round(sum(quantity * price), 2) as takings
            from orders join plants on plants.code = orders.plant
            group by name
        to: { connection: shop, table: takings, mode: replace }
