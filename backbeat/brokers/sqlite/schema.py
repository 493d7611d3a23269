"""The embedded broker's tables. `MIGRATIONS[n]` takes them from format n to n + 1."""

MIGRATIONS = [
    [
        # A message is delayed while it has `due`, leased while it has `holder`, and otherwise ready.
        # Ids are never reused, so a late acknowledgement cannot name another message.
        """CREATE TABLE messages (
            id INTEGER PRIMARY KEY AUTOINCREMENT, queue TEXT NOT NULL, priority INTEGER NOT NULL,
            due REAL, holder TEXT, deaths INTEGER, envelope BLOB NOT NULL)""",
        "CREATE INDEX ready ON messages (queue, priority DESC, id) WHERE holder IS NULL AND due IS NULL",
        "CREATE INDEX delayed ON messages (due) WHERE due IS NOT NULL",
        "CREATE INDEX leased ON messages (holder) WHERE holder IS NOT NULL",
        "CREATE TABLE holders (name TEXT PRIMARY KEY, expires REAL NOT NULL) WITHOUT ROWID",
        # A temporary queue's bindings expire unless their declarer renews them.
        """CREATE TABLE bindings (
            exchange TEXT NOT NULL, kind TEXT NOT NULL, routing_key TEXT NOT NULL, queue TEXT NOT NULL, expires REAL,
            PRIMARY KEY (exchange, routing_key, queue)) WITHOUT ROWID""",
        """CREATE TABLE dead_letters (
            id TEXT NOT NULL, task TEXT, reason TEXT NOT NULL, deliveries INTEGER NOT NULL, queue TEXT NOT NULL,
            parked_at REAL NOT NULL, envelope BLOB NOT NULL, priority INTEGER NOT NULL)""",
        "CREATE INDEX dead_letters_by_id ON dead_letters (id)",
    ]
]
