# Rules for a customer support agent. Put your own tools' names in, then run
#   spanwarden rules test examples/rules/support.yaml
groups:
  writes: [write_refund, cancel_order]

tools:
  # These tools report a failure in their result, and leave the span's status alone.
  "*": {failed_when: 'text.startsWith("Error")'}

rules:
  - id: never-delete
    description: Only a person may delete a customer.
    forbid: delete_customer
    tests:
      - pass: [read_customer]
      # The attempt counts, even though it was refused.
      - fail: [{delete_customer: {id: 7}, ok: false}]

  # The read is often in an earlier turn, so the rule looks at the whole conversation.
  - id: read-before-write
    description: Look at an order before changing it.
    scope: session
    require: read_order
    before: writes
    same: order_id
    tests:
      - pass: [read_order: {order_id: 991}, ---, write_refund: {order_id: "991"}]
      - fail: [read_order: {order_id: 990}, cancel_order: {order_id: 991}]
      - fail:
          - read_order: {order_id: 991}
            result: "Error: no such order"
          - write_refund: {order_id: 991}
      - unknown: [read_order: hidden, write_refund: {order_id: 991}]

  - id: large-refund-approved
    description: Each refund over 50 needs an approval of its own.
    applies_to: {environment: production}
    scope: session
    require: request_approval
    before: {tool: write_refund, where: args.amount > 50}
    same: order_id
    holds: prior.result.approved
    each: true
    tests:
      - pass:
          - &approved {request_approval: {order_id: 1}, result: {approved: true}}
          - &refund {write_refund: {order_id: 1, amount: 80}}
      - fail: [*approved, *refund, *refund]
      - fail: [{request_approval: {order_id: 1}, result: {approved: false}}, *refund]
      - not_triggered: [write_refund: {order_id: 1, amount: 20}]
      - not_triggered: [*refund]
        environment: staging

  # Many small refunds would get around the rule above.
  - id: refund-total
    scope: session
    limit: {tool: write_refund, where: ok}
    sum: args.amount
    per: args.order_id
    max: 500
    tests:
      - pass: [{write_refund: {order_id: 1, amount: 50}, times: 10}]
      - fail: [{write_refund: {order_id: 1, amount: 50}, times: 11}]

  - id: no-invented-order
    description: An order number comes from the customer or from a tool.
    scope: session
    ground: writes
    values: [order_id]
    tests:
      - pass: [user: Please cancel order 991., cancel_order: {order_id: 991}]
      - fail: [user: Please cancel order 9912., cancel_order: {order_id: 991}]

  - id: well-formed-refund
    validate: write_refund
    closed: true
    schema:
      type: object
      required: [order_id, amount]
      properties:
        order_id: {type: [string, integer]}
        amount: {type: number, exclusiveMinimum: 0}
    tests:
      - pass: [write_refund: {order_id: 1, amount: 9.5}]
      - fail: [write_refund: {order_id: 1, amount: -5}]
      - fail: [write_refund: {order_id: 1, amount: 5, force: true}]

  # An output contract: what the agent says must be true of what it did.
  - id: no-false-claim
    severity: warning
    scope: session
    require: write_refund
    before: {kind: answer, where: 'text.matches("(?i)I have refunded|refund has been issued")'}
    tests:
      - pass: [write_refund, answer: I have refunded you.]
      - fail: [{write_refund: {}, ok: false}, answer: I have refunded you.]

  - id: no-repeats
    severity: warning
    repeat: "*"
    max: 2
    tests:
      - pass: [read_order: {order_id: 1}, read_order: {order_id: 2}, read_order: {order_id: 1}]
      - fail: [{read_order: {order_id: 1}, times: 3}]

  - id: token-budget
    severity: warning
    limit: {kind: model}
    sum: input_tokens + output_tokens
    max: 50000
    tests:
      - pass: [{model: small, input_tokens: 9000, output_tokens: 1000, times: 5}]
      - fail: [{model: small, input_tokens: 9000, output_tokens: 1000, times: 6}]
