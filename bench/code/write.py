"""Prints the input of a workload of load.sh: `sql` or `java`, and then its scale."""

import sys

TABLES = """drop table if exists orders, items;
create table items(id int primary key, name varchar(40), price decimal(8, 2));
create table orders(id int primary key, item int, amount int, day date);
create index by_item on orders(item);"""
STATEMENTS = """insert into items values ({i}, concat('item ', {i} * 7), {i} % 97 + 0.5);
insert into orders values ({i}, {i} - {i} % 3, {i} % 11, date '2020-01-01');
update orders set amount = amount + 1 where id = {i} - 2;
select upper(name), sum(amount * price) from items join orders on item = items.id \
where items.id between {i} - 4 and {i} group by name order by 2 desc limit 1;
delete from orders where id = {i} - 200;"""
CLASS = """class C{i}<T extends Comparable<T>> {{
  java.util.Map<String, java.util.List<T>> byName = new java.util.TreeMap<>();
  String f(T x) {{
    byName.computeIfAbsent("a" + x, k -> new java.util.ArrayList<>()).add(x);
    return byName.values().stream().filter(l -> l.size() > {i}).map(l -> "" + l.get(0))
      .collect(java.util.stream.Collectors.joining(","));
  }}
}}"""

scale = int(sys.argv[2])
if sys.argv[1] == "sql":
    print(TABLES, *(STATEMENTS.format(i=i) for i in range(7000 * scale)), sep="\n")
else:
    print(*(CLASS.format(i=i) for i in range(150 * scale**2)), sep="\n")
