-- Runs once on each tablet, when its volume is empty.

-- From its next start on, the server is closed until the gate gives it a role.
SET PERSIST_ONLY super_read_only = ON;

-- The image has loaded time zones through the binary log. With those GTIDs, each replica would
-- have transactions that its primary lacks.
RESET BINARY LOGS AND GTIDS;

SET sql_log_bin = OFF;
CREATE USER shardgate IDENTIFIED BY 'shardgate';
GRANT ALL ON *.* TO shardgate WITH GRANT OPTION;
