SELECT sum(abalance) FROM pgbench_accounts
WHERE aid = ANY (ARRAY(SELECT 1 + floor(random() * 4000000)::int FROM generate_series(1, 200)));
