-- Run once, when the volume is new. The workers' role cannot open the schedulers' store.
\getenv store_password STORE_PASSWORD
\getenv warehouse_password WAREHOUSE_PASSWORD

create role tideload login password :'store_password';
create database tideload owner tideload;
revoke all on database tideload from public;

create role warehouse login password :'warehouse_password';
create database warehouse owner warehouse;
revoke all on database warehouse from public;
