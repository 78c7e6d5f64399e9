// Compiles and renders many small templates, which keeps the parser, the compilers and the
// runtime all busy.
const util = require("util");

let length = 0;
for (let page = 0; page < 9000 * process.argv[2]; page++) {
  const render = new Function("rows", `
    return rows.filter(row => row.id % ${2 + (page % 7)}).sort((a, b) => a.name < b.name ? -1 : 1)
      .map(row => \`<li id="p${page}">\${row.name.replace(/[aeiou]/g, v => v.toUpperCase())}</li>\`)
      .join("")`);
  const rows = Array.from({ length: 60 }, (_, id) => ({
    id,
    name: (id * 7919 + page).toString(36),
    day: new Date(id * 864e5).toISOString(),
  }));
  length += render(JSON.parse(JSON.stringify(rows))).length;
  length += util.inspect(new Map(rows.slice(0, 4).map((row) => [row.day, row]))).length;
}
console.log(length);
