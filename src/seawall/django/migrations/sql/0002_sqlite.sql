CREATE TABLE seawall_backlog_samples (
	sampled_at BIGINT NOT NULL, 
	subscription VARCHAR(100) NOT NULL, 
	backlog BIGINT NOT NULL, 
	retrying BIGINT NOT NULL, 
	dead_letters BIGINT NOT NULL, 
	oldest_age_ms BIGINT, 
	PRIMARY KEY (sampled_at, subscription)
);

CREATE TABLE seawall_broker_positions (
	listener VARCHAR(100) NOT NULL, 
	log VARCHAR(255) NOT NULL, 
	position TEXT NOT NULL, 
	PRIMARY KEY (listener, log)
);

CREATE TABLE seawall_handler_transactions (
	digest VARCHAR(64) NOT NULL, 
	lease VARCHAR(32) NOT NULL, 
	began_at BIGINT NOT NULL, 
	PRIMARY KEY (digest, lease)
);

CREATE INDEX seawall_outbox_lane ON seawall_outbox (lane, seq) WHERE message_key IS NOT NULL;

CREATE INDEX seawall_outbox_topic ON seawall_outbox (topic, seq);

ALTER TABLE seawall_queue ADD COLUMN head_of BIGINT;

ALTER TABLE seawall_queue ADD COLUMN retries INTEGER DEFAULT 0 NOT NULL;

ALTER TABLE seawall_queue ADD COLUMN failing_since BIGINT;

ALTER TABLE seawall_queue ADD COLUMN last_error TEXT;

ALTER TABLE seawall_queue ADD COLUMN cause VARCHAR(255);

CREATE INDEX seawall_queue_cause ON seawall_queue (cause, subscription, dead_at) WHERE cause IS NOT NULL;

CREATE INDEX seawall_queue_failing ON seawall_queue (failing_since, subscription) WHERE failing_since IS NOT NULL;

CREATE UNIQUE INDEX seawall_queue_head ON seawall_queue (head_of, subscription) WHERE head_of IS NOT NULL;

CREATE TABLE seawall_saga_signals (
	saga_id VARCHAR(255) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	data TEXT NOT NULL, 
	created_at BIGINT NOT NULL, 
	PRIMARY KEY (saga_id, name)
);

CREATE INDEX seawall_saga_signals_age ON seawall_saga_signals (created_at);

ALTER TABLE seawall_sagas ADD COLUMN waiting_for VARCHAR(255);

ALTER TABLE seawall_sagas ADD COLUMN wakes_at BIGINT;

CREATE INDEX seawall_sagas_name ON seawall_sagas (name, state, started_at);

CREATE INDEX seawall_sagas_started ON seawall_sagas (started_at);

CREATE TABLE seawall_subscription_states (
	name VARCHAR(100) NOT NULL, 
	paused_at BIGINT, 
	paused_by VARCHAR(255), 
	held_until BIGINT, 
	former_names TEXT, 
	PRIMARY KEY (name)
);

CREATE TABLE seawall_task_results (
	id VARCHAR(64) NOT NULL, 
	task VARCHAR(255) NOT NULL, 
	backend VARCHAR(255) NOT NULL, 
	status VARCHAR(16) NOT NULL, 
	arguments TEXT NOT NULL, 
	return_value TEXT, 
	errors TEXT, 
	worker_ids TEXT, 
	enqueued_at BIGINT NOT NULL, 
	started_at BIGINT, 
	last_attempted_at BIGINT, 
	finished_at BIGINT, 
	PRIMARY KEY (id)
);

CREATE INDEX seawall_task_results_age ON seawall_task_results (finished_at);

CREATE TABLE seawall_workers (
	id VARCHAR(32) NOT NULL, 
	host VARCHAR(255) NOT NULL, 
	pid BIGINT NOT NULL, 
	subscriptions TEXT NOT NULL, 
	in_flight INTEGER NOT NULL, 
	started_at BIGINT NOT NULL, 
	heartbeat_at BIGINT NOT NULL, 
	expires_at BIGINT NOT NULL, 
	PRIMARY KEY (id)
);

UPDATE seawall_schema SET version = 2;
