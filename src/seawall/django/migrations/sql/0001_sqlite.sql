CREATE TABLE seawall_idempotency_keys (
	digest VARCHAR(64) NOT NULL, 
	fingerprint VARCHAR(64), 
	state VARCHAR(16) NOT NULL, 
	effect VARCHAR(16) NOT NULL, 
	holder VARCHAR(32) NOT NULL, 
	leased_until BIGINT NOT NULL, 
	expires_at BIGINT NOT NULL, 
	status INTEGER, 
	headers TEXT, 
	body TEXT, 
	PRIMARY KEY (digest)
);

CREATE INDEX seawall_idempotency_keys_expiry ON seawall_idempotency_keys (expires_at);

CREATE TABLE seawall_inbox (
	digest VARCHAR(64) NOT NULL, 
	handler VARCHAR(100) NOT NULL, 
	marked_at BIGINT NOT NULL, 
	PRIMARY KEY (digest)
);

CREATE INDEX seawall_inbox_age ON seawall_inbox (handler, marked_at);

CREATE TABLE seawall_leases (
	name VARCHAR(255) NOT NULL, 
	holder VARCHAR(32) NOT NULL, 
	expires_at BIGINT NOT NULL, 
	PRIMARY KEY (name)
);

CREATE TABLE seawall_outbox (
	seq INTEGER NOT NULL, 
	id VARCHAR(255) NOT NULL, 
	source VARCHAR(255) NOT NULL, 
	topic VARCHAR(255) NOT NULL, 
	message_key VARCHAR(255), 
	payload TEXT NOT NULL, 
	headers TEXT, 
	created_at BIGINT, 
	size INTEGER NOT NULL, 
	lane BIGINT NOT NULL, 
	due_at BIGINT NOT NULL, 
	PRIMARY KEY (seq)
);

CREATE TABLE seawall_queue (
	seq INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	subscription VARCHAR(100) NOT NULL, 
	id VARCHAR(255) NOT NULL, 
	source VARCHAR(255) NOT NULL, 
	topic VARCHAR(255) NOT NULL, 
	message_key VARCHAR(255), 
	payload TEXT NOT NULL, 
	headers TEXT, 
	created_at BIGINT, 
	size INTEGER NOT NULL, 
	lane BIGINT NOT NULL, 
	queued_at BIGINT NOT NULL, 
	due_at BIGINT NOT NULL, 
	position BIGINT DEFAULT 4611686018427387904 NOT NULL, 
	state VARCHAR(16) DEFAULT 'ready' NOT NULL, 
	lease VARCHAR(32), 
	attempts INTEGER DEFAULT 0 NOT NULL, 
	losses INTEGER DEFAULT 0 NOT NULL, 
	replays INTEGER DEFAULT 0 NOT NULL, 
	errors TEXT, 
	dead_at BIGINT
);

CREATE INDEX seawall_queue_dead ON seawall_queue (dead_at) WHERE dead_at IS NOT NULL;

CREATE INDEX seawall_queue_due ON seawall_queue (subscription, due_at, seq);

CREATE INDEX seawall_queue_lane ON seawall_queue (lane, subscription, position) WHERE position < 4611686018427387904;

CREATE TABLE seawall_sagas (
	id VARCHAR(255) NOT NULL, 
	name VARCHAR(64) NOT NULL, 
	version BIGINT NOT NULL, 
	nonce VARCHAR(32) NOT NULL, 
	input TEXT NOT NULL, 
	headers TEXT, 
	"plan" TEXT NOT NULL, 
	history TEXT NOT NULL, 
	state VARCHAR(16) NOT NULL, 
	reason TEXT, 
	revision BIGINT NOT NULL, 
	message_id VARCHAR(32) NOT NULL, 
	holder VARCHAR(32), 
	started_at BIGINT NOT NULL, 
	deadline_ms BIGINT, 
	ended_at BIGINT, 
	PRIMARY KEY (id)
);

CREATE INDEX seawall_sagas_state ON seawall_sagas (state, ended_at);

CREATE TABLE seawall_schema (
	version INTEGER NOT NULL, 
	PRIMARY KEY (version)
);

CREATE TABLE seawall_source (
	source VARCHAR(255) NOT NULL, 
	PRIMARY KEY (source)
);

CREATE TABLE seawall_subscriptions (
	name VARCHAR(100) NOT NULL, 
	pattern VARCHAR(255) NOT NULL, 
	kind VARCHAR(16) NOT NULL, 
	PRIMARY KEY (name, pattern)
);

INSERT INTO seawall_schema (version) VALUES (1);
