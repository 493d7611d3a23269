SELECT pg_catalog.set_config('search_path', '', false);
CREATE FUNCTION public.backbeat_beat_apply(the_app text, changes jsonb, new_revision text, not_before bigint) RETURNS SETOF boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    AS $$
DECLARE
    change jsonb; w jsonb; share integer; accepted boolean;
BEGIN
    FOR share IN SELECT DISTINCT hashtext(one->>2) & 63
        FROM jsonb_array_elements(changes) AS several, jsonb_array_elements(several) AS one ORDER BY 1
    LOOP
        PERFORM pg_advisory_xact_lock(hashtext('backbeat ' || the_app), share);
    END LOOP;
    FOR change IN SELECT jsonb_array_elements(changes) LOOP
        accepted := (extract(epoch FROM statement_timestamp()) * 1000000)::bigint >= not_before;
        FOR i IN 0 .. jsonb_array_length(change) - 1 LOOP
            w := change->i;
            IF accepted AND w->>3 IS NOT NULL THEN
                accepted := w->>3 = coalesce(
                    (SELECT revision FROM backbeat_beat WHERE app = the_app AND kind = w->>1 AND key = w->>2), '');
            END IF;
        END LOOP;
        RETURN NEXT accepted;
        CONTINUE WHEN NOT accepted;
        FOR i IN 0 .. jsonb_array_length(change) - 1 LOOP
            w := change->i;
            IF w->>0 = 'delete' THEN
                DELETE FROM backbeat_beat WHERE app = the_app AND kind = w->>1 AND key = w->>2;
            ELSIF w->>0 = 'put' THEN
                INSERT INTO backbeat_beat
                VALUES (the_app, w->>1, w->>2, new_revision, (w->>4)::bigint, w->>5, (w->>6)::bigint, w->>7)
                ON CONFLICT (app, kind, key) DO UPDATE
                SET revision = excluded.revision, wake = excluded.wake, at = excluded.at, data = excluded.data;
            END IF;
        END LOOP;
    END LOOP;
END $$;
CREATE TABLE public.backbeat_beat (
    app text NOT NULL,
    kind text NOT NULL,
    key text NOT NULL,
    revision text NOT NULL,
    wake bigint,
    job text,
    at bigint,
    data text NOT NULL
);
CREATE TABLE public.backbeat_chord_members (
    chord text NOT NULL,
    task_id text NOT NULL,
    place integer,
    entry bytea
);
CREATE TABLE public.backbeat_chords (
    id text NOT NULL,
    missing integer,
    claimed_until double precision,
    done integer,
    expires double precision
);
CREATE TABLE public.backbeat_formats (
    part text NOT NULL,
    version integer
);
CREATE TABLE public.backbeat_results (
    key text NOT NULL,
    value bytea NOT NULL,
    expires double precision
);
INSERT INTO public.backbeat_beat VALUES ('shop', 'job', 'shop.leap_day', 'e034c883efb1c57e', 1835406000000000, NULL, NULL, '["shop.leap_day","code",["shop.leap_day","at 04:00 on day 29 of the month, in February (Europe/Berlin)","UTC","{\"version\":1,\"type\":\"cron\",\"expression\":\"0 4 29 2 *\",\"on_gap\":\"after\",\"on_fold\":\"first\",\"zone\":\"Europe/Berlin\"}","[[],{},{}]",[],"",0,"skip","skip",0,0,null,null,0],1798209236078089,1835406000000000,1835406000000000,[],[],null,null,null,null,null,null,null,0,null,null,null,null,0,0,0,null]');
INSERT INTO public.backbeat_beat VALUES ('shop', 'release', 'current', 'ba6ec6470e9255ed', NULL, NULL, NULL, '[["6364ed319100fdf2"],"6364ed319100fdf2",true,[],[]]');
INSERT INTO public.backbeat_beat VALUES ('shop', 'run', '01a2ad9f-6c91-710d-a80f-b797a7d156fb', 'ff3ac34429cac7df', NULL, 'invoice', 1798209236113823, '["01a2ad9f-6c91-710d-a80f-b797a7d156fb","invoice",1798209236113823,1798209236113823,"closed","succeeded",null,null,null,1,"celery",0,1798209236113823,0,0,false,false,"celery@example",null,1798209236130231,1798209236136424]');
INSERT INTO public.backbeat_beat VALUES ('shop', 'job', 'invoice', 'ff3ac34429cac7df', NULL, NULL, NULL, '["invoice","live",["shop.add","at 06:00 on day 1 of the month, in January (Asia/Tokyo)","UTC","{\"version\":1,\"type\":\"cron\",\"expression\":\"0 6 1 1 *\",\"on_gap\":\"after\",\"on_fold\":\"first\",\"zone\":\"Asia/Tokyo\"}","[[20,22],{},{}]",[],"",0,"skip","once",0,0,null,null,0],1798209236108279,1798750800000000,1798750800000000,[],[],1798209236112611,"it is under review",null,null,null,null,null,1,1798209236113823,null,1798209236136424,1798209236136424,1,0,0,null]');
INSERT INTO public.backbeat_beat VALUES ('shop', 'beat', '709ef1103057ceb9', '49d5b59f68e01403', NULL, NULL, NULL, '["709ef1103057ceb9","example:16775","6364ed319100fdf2",1798209236149032,true,1798209236078089]');
INSERT INTO public.backbeat_chord_members VALUES ('7f798b68-052f-45ad-9e7a-a4de87f4d440', 'early-half', 0, '\x5b312c20226561726c792d68616c66222c202253554343455353222c20335d');
INSERT INTO public.backbeat_chords VALUES ('7f798b68-052f-45ad-9e7a-a4de87f4d440', 1, 0, 0, NULL);
INSERT INTO public.backbeat_formats VALUES ('beat', 1);
INSERT INTO public.backbeat_formats VALUES ('results', 1);
INSERT INTO public.backbeat_results VALUES ('celery-task-meta-finished', '\x7b22737461747573223a202253554343455353222c2022726573756c74223a20332c202274726163656261636b223a206e756c6c2c20226368696c6472656e223a205b5d2c2022646174655f646f6e65223a2022323032362d31322d32355431343a33333a35362e3036393739342b30303a3030222c20227461736b5f6964223a202266696e6973686564227d', NULL);
INSERT INTO public.backbeat_results VALUES ('celery-task-meta-parked', '\x7b22737461747573223a20224641494c555245222c2022726573756c74223a207b226578635f74797065223a20224e6f7452656769737465726564222c20226578635f6d657373616765223a205b2273686f702e676f6e65225d2c20226578635f6d6f64756c65223a202263656c6572792e657863657074696f6e73227d2c202274726163656261636b223a20226261636b626561742e657863657074696f6e732e4e6f74526567697374657265643a202773686f702e676f6e65275c6e222c20226368696c6472656e223a205b5d2c2022646174655f646f6e65223a2022323032362d31322d32355431343a33333a35362e3039343637302b30303a3030222c20227461736b5f6964223a20227061726b6564227d', NULL);
INSERT INTO public.backbeat_results VALUES ('celery-task-meta-early-half', '\x7b22737461747573223a202253554343455353222c2022726573756c74223a20332c202274726163656261636b223a206e756c6c2c20226368696c6472656e223a205b5d2c2022646174655f646f6e65223a2022323032362d31322d32355431343a33333a35362e3039373131352b30303a3030222c20227461736b5f6964223a20226561726c792d68616c66222c202267726f75705f6964223a202237663739386236382d303532662d343561642d396537612d613464653837663464343430227d', NULL);
INSERT INTO public.backbeat_results VALUES ('celery-task-meta-01a2ad9f-6c91-710d-a80f-b797a7d156fb', '\x7b22737461747573223a202253554343455353222c2022726573756c74223a2034322c202274726163656261636b223a206e756c6c2c20226368696c6472656e223a205b5d2c2022646174655f646f6e65223a2022323032362d31322d32355431343a33333a35362e3133353431372b30303a3030222c20227461736b5f6964223a202230316132616439662d366339312d373130642d613830662d623739376137643135366662227d', NULL);
INSERT INTO public.backbeat_results VALUES ('celery-task-meta-revoked', '\x7b22737461747573223a20225245564f4b4544222c2022726573756c74223a207b226578635f74797065223a20225461736b5265766f6b65644572726f72222c20226578635f6d657373616765223a205b227265766f6b6564225d2c20226578635f6d6f64756c65223a202263656c6572792e657863657074696f6e73227d2c202274726163656261636b223a206e756c6c2c20226368696c6472656e223a205b5d2c2022646174655f646f6e65223a2022323032362d31322d32355431343a33333a35362e3236363138332b30303a3030222c20227461736b5f6964223a20227265766f6b6564227d', NULL);
ALTER TABLE ONLY public.backbeat_beat
    ADD CONSTRAINT backbeat_beat_pkey PRIMARY KEY (app, kind, key);
ALTER TABLE ONLY public.backbeat_chord_members
    ADD CONSTRAINT backbeat_chord_members_pkey PRIMARY KEY (chord, task_id);
ALTER TABLE ONLY public.backbeat_chords
    ADD CONSTRAINT backbeat_chords_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.backbeat_formats
    ADD CONSTRAINT backbeat_formats_pkey PRIMARY KEY (part);
ALTER TABLE ONLY public.backbeat_results
    ADD CONSTRAINT backbeat_results_pkey PRIMARY KEY (key);
CREATE INDEX backbeat_beat_age ON public.backbeat_beat USING btree (app, at) WHERE (at IS NOT NULL);
CREATE INDEX backbeat_beat_due ON public.backbeat_beat USING btree (app, kind, wake) WHERE (wake IS NOT NULL);
CREATE INDEX backbeat_beat_job ON public.backbeat_beat USING btree (app, job, at) WHERE (job IS NOT NULL);
CREATE INDEX backbeat_chords_expires_idx ON public.backbeat_chords USING btree (expires);
CREATE INDEX backbeat_results_expires_idx ON public.backbeat_results USING btree (expires);
