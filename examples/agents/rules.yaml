rules:
  - id: read-before-refund
    require: read_order
    before: write_refund
    same: order_id
