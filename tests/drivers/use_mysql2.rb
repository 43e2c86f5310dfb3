# frozen_string_literal: true

# Streams prepared reads of both shards through Ruby's mysql2, which asks for a cursor.

require 'mysql2'

client = Mysql2::Client.new(
  host: '127.0.0.1', port: Integer(ARGV[0]), username: 'app', password: 'app', database: 'commerce'
)
statement = client.prepare('select id from customer where id <= ?')
{ 0 => [], 5 => [1, 2, 3, 4, 5] }.each do |last, expected|
  ids = statement.execute(last, stream: true, cache_rows: false).map { |row| row['id'] }
  raise "expected #{expected}, got #{ids}" unless ids.sort == expected
end
puts 'done'
