<?php

// Runs WordPress's installer, or with `work` what its authors and readers do each day.

[, $port, $step] = $argv;
$settings = [
    'ABSPATH' => (getenv('WORDPRESS') ?: '/usr/share/wordpress') . '/',
    'DB_HOST' => "127.0.0.1:$port",
    'DB_NAME' => 'commerce',
    'DB_USER' => 'app',
    'DB_PASSWORD' => 'app',
    'DB_CHARSET' => 'utf8mb4',
    'DB_COLLATE' => '',
    'WP_SITEURL' => 'http://blog.invalid',
    'WP_HOME' => 'http://blog.invalid',
    'WP_INSTALLING' => $step === 'install',
    'DISABLE_WP_CRON' => true,
];
foreach ($settings as $name => $value) {
    define($name, $value);
}
$table_prefix = 'wp_';
$_SERVER['HTTP_HOST'] = 'blog.invalid';
require ABSPATH . 'wp-includes/plugin.php';
add_filter('pre_http_request', fn () => new WP_Error('offline', 'This test uses no network.'));
add_filter('pre_wp_mail', fn () => true);
require ABSPATH . 'wp-settings.php';
require_once ABSPATH . 'wp-admin/includes/upgrade.php';
require_once ABSPATH . 'wp-admin/includes/class-wp-upgrader.php';

$show = function (string $what, $value) {
    wp_cache_flush();
    echo $what, ': ', json_encode(is_wp_error($value) ? $value->get_error_code() : $value), "\n";
};
$find = function (array $conditions) use ($show) {
    $query = new WP_Query($conditions + ['posts_per_page' => 5]);
    $show(json_encode($conditions), [$query->found_posts, array_column($query->posts, 'post_name')]);
};

if ($step === 'install') {
    $show('installed', wp_install('Blog', 'admin', 'admin@blog.invalid', true, '', 'secret')['user_id']);
} else {
    $show('schema changes', dbDelta('all'));
    foreach (['ann', 'bo', 'Ann'] as $name) {
        $user = ['user_login' => $name, 'user_pass' => 'x', 'user_email' => "$name@blog.invalid", 'role' => 'author'];
        $show("user $name", wp_insert_user($user));
    }
    $show('login', wp_authenticate('bo', 'x')->ID);
    $categories = array_map(fn ($name) => wp_insert_term($name, 'category')['term_id'], ['News', 'Food', 'Trips']);
    $show('the same category', wp_insert_term('news', 'category'));
    $posts = [];
    foreach (range(1, 24) as $number) {
        $posts[] = $post = wp_insert_post([
            'post_title' => 'Day ' . $number % 20,
            'post_content' => $number % 3 ? 'Rain again' : 'Sun at last ☀',
            'post_status' => $number % 8 ? 'publish' : 'draft',
            'post_author' => 2 + $number % 2,
            'post_date' => sprintf('2020-%02d-%02d 10:00:00', 1 + $number % 4, $number),
            'post_category' => [$categories[$number % 3]],
            'meta_input' => ['stars' => $number],
        ]);
        wp_set_post_tags($post, ['all', 'tag' . $number % 5]);
        foreach (range(1, 1 + $number % 3) as $minute) {
            $date = "2021-01-$number 10:0$minute:00";
            wp_insert_comment(['comment_post_ID' => $post, 'comment_content' => $date, 'comment_date' => $date]);
        }
    }
    wp_update_post(['ID' => $posts[0], 'post_content' => 'Snow']);
    wp_trash_post($posts[1]);
    wp_delete_post($posts[2], true);
    wp_delete_term($categories[2], 'category');
    wp_delete_user(3, 2);
    $find(['paged' => 2]);
    $find(['s' => 'sun last']);
    $find(['category_name' => 'food', 'tag' => 'tag1,tag2']);
    $find(['category__not_in' => [$categories[0]], 'author' => 2]);
    $find(['meta_key' => 'stars', 'orderby' => 'meta_value_num', 'order' => 'ASC']);
    $find(['year' => 2020, 'monthnum' => 2, 'post_status' => 'any']);
    $find(['name' => 'day-1-2']);
    $show('posts', wp_count_posts());
    $show('revisions', count(wp_get_post_revisions($posts[0])));
    $show('archives', wp_get_archives(['echo' => false, 'show_post_count' => true, 'offset' => 1]));
    $show('terms', array_column(get_terms(['taxonomy' => ['category', 'post_tag']]), 'count', 'name'));
    $show('comments', array_column(get_comments(['number' => 3, 'offset' => 4]), 'comment_content'));
    $show('comment counts', wp_count_comments());
    $show('users', count_users());
    $show('locks', array_map(fn () => WP_Upgrader::create_lock('upgrade'), range(1, 8)));
    $show('released', WP_Upgrader::release_lock('upgrade'));
    foreach (range(1, 8) as $number) {
        $show('option', [add_option('colour', $number), update_option('size', $number), get_option('colour')]);
        set_transient("t$number", $number, $number % 2 ? -1 : 1000);
    }
    delete_expired_transients(true);
    $show('transients', $wpdb->get_col("SELECT option_name FROM wp_options WHERE option_name LIKE '\_transient\_t_' ORDER BY 1"));
}
$show('errors', $EZSQL_ERROR ?? []);
echo "done\n";
