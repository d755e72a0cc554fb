# The quickstart's exports, loaded into PostgreSQL. After a change: docker compose run --rm apply

connections:
  exports: /exports
  warehouse: "postgres://warehouse:${WAREHOUSE_PASSWORD}@postgres/warehouse"

jobs:
  nursery:
    description: Plants and their orders.
    schedule: "* * * * *"
    steps:
      plants:
        from: { connection: exports, files: plants.csv }
        to: { connection: warehouse, table: plants, mode: upsert, key: [code] }
      orders:
        from: { connection: exports, files: orders.csv, incremental: ordered_at }
        to: { connection: warehouse, table: orders, mode: append }
